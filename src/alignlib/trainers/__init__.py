"""The algorithms, one to a file. A trainer is single-process code over the whole batch."""
