"""Faster ways to compute what transformers' own layers do: packed attention, FlexAttention and oneDNN."""
