path: facebook/opt-6.7b
