path: facebook/opt-13b
