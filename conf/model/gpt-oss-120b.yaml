path: openai/gpt-oss-120b
