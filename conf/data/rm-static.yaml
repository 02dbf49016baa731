# Evaluate with data.eval_split=test.
path: Dahoas/rm-static
