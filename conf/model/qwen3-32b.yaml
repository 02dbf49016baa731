path: Qwen/Qwen3-32B
