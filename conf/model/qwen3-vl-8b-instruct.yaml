path: Qwen/Qwen3-VL-8B-Instruct
