# What the three stages have in common. Each takes its own share of the prompts, so none trains on another's.
defaults:
  - data: hh-rlhf
data:
  shares: [2, 4, 4]
  max_length: 256
  eval_fraction: 0.2
