path: Qwen/Qwen3-1.7B
