path: openai-community/gpt2-medium
