# Stage 3 of 3. The critic starts from the reward model.
defaults:
  - algorithm: ppo
  - reward: model
  - data: rm-static
  - parallel: zero2
model:
  path: runs/deepspeed-chat/sft/model
reward_model:
  path: runs/deepspeed-chat/reward-model/model
algorithm:
  whiten_advantages: false
data:
  shares: [2, 4, 4]
  max_prompt_length: 256
sampling:
  max_new_tokens: 256
optimizer:
  lr: 9.65e-6
  schedule: cosine
  warmup_steps: 100
  ema_decay: 0.992
critic_optimizer:
  lr: 5e-6
  schedule: cosine
  warmup_steps: 100
train:
  batch_size: 32
log:
  tensorboard: true
seed: 1234
output_dir: runs/deepspeed-chat/ppo
