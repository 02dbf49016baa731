# Run the three files in turn, from one working folder.
defaults:
  - data.yaml
  - algorithm: sft
  - model: distilgpt2
data:
  eval_limit: 64
optimizer:
  lr: 1e-4
train:
  max_steps: 20
output_dir: runs/hh-rlhf/sft
