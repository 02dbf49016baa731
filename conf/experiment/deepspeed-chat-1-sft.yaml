# DeepSpeed-Chat's OPT-1.3B recipe for eight GPUs, stage 1 of 3. It has not been run at this size.
defaults:
  - algorithm: sft
  - model: opt-1.3b
  - parallel: zero2
data:
  sources:
    - Dahoas/rm-static
    - Dahoas/full-hh-rlhf
    - Dahoas/synthetic-instruct-gptj-pairwise
    - yitingxie/rlhf-reward-datasets
  shares: [2, 4, 4]
  template: hh
  max_length: 512
  too_long: cut
optimizer:
  lr: 9.65e-6
  schedule: cosine
train:
  batch_size: 64
  epochs: 16
log:
  tensorboard: true
seed: 1234
output_dir: runs/deepspeed-chat/sft
