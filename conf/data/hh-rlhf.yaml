# Evaluate with data.eval_split=test.
path: Anthropic/hh-rlhf
