# The critic starts as a copy of the reward model.
defaults:
  - data.yaml
  - algorithm: ppo
  - reward: model
model:
  path: runs/hh-rlhf/sft/model
reward_model:
  path: runs/hh-rlhf/reward-model/model
data:
  max_prompt_length: 64
  eval_limit: 64
algorithm:
  score:
    scaling: mean-std
optimizer:
  lr: 3e-5
train:
  max_steps: 20
output_dir: runs/hh-rlhf/ppo
