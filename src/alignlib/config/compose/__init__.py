"""Composition with Hydra: presets, experiment files, overrides and stages."""
