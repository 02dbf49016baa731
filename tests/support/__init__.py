"""What the tests share: tiny models, the experiments, and launches of several ranks."""
