path: openai-community/gpt2-xl
