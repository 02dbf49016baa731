path: facebook/opt-350m
