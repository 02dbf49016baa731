path: Qwen/Qwen2.5-14B
