path: Qwen/Qwen3-Next-80B-A3B-Instruct
