path: meta-llama/Llama-2-70b-hf
