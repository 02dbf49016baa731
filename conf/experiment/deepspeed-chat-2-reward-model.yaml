# Stage 2 of 3, on the same sources as stage 1.
defaults:
  - deepspeed-chat-1-sft
  - algorithm: reward-model
  - model: opt-350m
  - parallel: zero0
optimizer:
  lr: 5e-5
  weight_decay: 0.1
train:
  batch_size: 32
  epochs: 1
output_dir: runs/deepspeed-chat/reward-model
