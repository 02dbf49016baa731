# What `make demo` runs: distilgpt2 learns to finish reviews warmly.
defaults:
  - algorithm: ppo
  - model: distilgpt2
  - data: demo
  - reward: sentiment
train:
  max_steps: 40
optimizer:
  lr: 3e-5
sampling:
  max_new_tokens: 24
eval:
  every: 20
