"""Faster ways to compute what transformers' own layers do. Each gives the same results, up to rounding.

- Everywhere: `attention` (packed rows), `activations` (a fused GELU) and `fp32_products` (logits that are not rounded).
- On a CPU: `matmul` (oneDNN) and `accumulation` (gradients added in place). The head uses both through `projection`.
- On a GPU: `flex` (FlexAttention), which must first pass `self_check`, as CUDA's `fp32_products` must.
"""
