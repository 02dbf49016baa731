"""Running transformers' own model classes on ragged rows, in one process."""
