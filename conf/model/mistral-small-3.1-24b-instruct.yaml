path: mistralai/Mistral-Small-3.1-24B-Instruct-2503
