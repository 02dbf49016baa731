path: openai-community/gpt2-large
