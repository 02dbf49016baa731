path: microsoft/Phi-4-mini-instruct
