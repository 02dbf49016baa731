# yaml-language-server: $schema=alignlib.schema.json
# alignlib experiment.yaml
extends: base.yaml
algorithm: grpo
algorithm.group_size: 4
reward: function
reward.target: rewards.py:variety
sampling:
  max_new_tokens: 16
optimizer:
  lr: 5e-5
