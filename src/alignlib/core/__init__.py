"""What every other package builds on: rows and batches, the registry, errors, random streams and storage."""
