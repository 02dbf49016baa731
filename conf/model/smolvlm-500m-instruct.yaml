path: HuggingFaceTB/SmolVLM-500M-Instruct
