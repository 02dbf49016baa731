path: meta-llama/Llama-2-13b-hf
