path: Qwen/Qwen3-235B-A22B
