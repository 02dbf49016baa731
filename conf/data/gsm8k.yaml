# Evaluate with data.eval_split=test.
path: openai/gsm8k
subset: main
