"""Rewards: the components that give each response a score."""
