"""What every other package builds on: the registry, errors, the ragged batch, random streams and ranks."""
