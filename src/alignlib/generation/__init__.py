"""Sampling responses: the `Generator` interface, and the local sampler behind it."""
