path: Qwen/Qwen3-14B
