path: facebook/opt-2.7b
