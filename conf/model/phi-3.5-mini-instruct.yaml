path: microsoft/Phi-3.5-mini-instruct
