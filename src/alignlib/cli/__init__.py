"""Hydra composition and the commands."""
