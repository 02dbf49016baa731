path: facebook/opt-1.3b
