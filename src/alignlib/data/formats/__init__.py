"""A reader for each file format. `by_suffix` lists them."""
