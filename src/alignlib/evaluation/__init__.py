"""Evaluation: metrics on held-out rows, statistics of rollouts, and the direction in which a metric improves."""
