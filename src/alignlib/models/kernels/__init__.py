"""Faster ways to compute what transformers' own layers do. Each gives the same results, up to rounding.

- Everywhere: `attention` (packed rows) and `activations` (a fused GELU).
- On a CPU: `matmul` (oneDNN) and `accumulation` (gradients added in place). The head uses both through `projection`.
- On a GPU: `flex` (FlexAttention), which must first pass `self_check`.
"""
