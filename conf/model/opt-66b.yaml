path: facebook/opt-66b
