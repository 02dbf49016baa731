path: microsoft/phi-4
