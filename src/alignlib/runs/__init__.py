"""A run: its config, its loop, its folder and its processes."""
