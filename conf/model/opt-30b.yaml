path: facebook/opt-30b
