path: facebook/opt-125m
