defaults:
  - data.yaml
  - algorithm: reward-model
model:
  path: runs/hh-rlhf/sft/model
data:
  eval_limit: 256
loss:
  centring: 0.01
optimizer:
  schedule: linear
train:
  max_steps: 60
output_dir: runs/hh-rlhf/reward-model
