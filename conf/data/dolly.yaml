# One split alone. Hold rows out with data.eval_fraction.
path: databricks/databricks-dolly-15k
