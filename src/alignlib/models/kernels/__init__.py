"""Faster ways to compute what transformers' own layers do. Each gives the same results, up to rounding.

- Everywhere: `attention` (packed rows), `activations` (a fused GELU), `llama_layers` (a fused norm and gate) and
  `fp32_products` (logits that are not rounded).
- On a CPU: `matmul` (the faster library) and `accumulation` (gradients added in place), which the head uses through
  `projection`, and `sparse_attention` (decoding).
- On a GPU: `flex` (FlexAttention), which must first pass `self_check`, as CUDA's `fp32_products` must.
"""
