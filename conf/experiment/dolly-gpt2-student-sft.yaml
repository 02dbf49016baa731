# The student's start in MiniLLM (Gu et al., 2024) and DistiLLM (Ko et al., 2024). Not yet reproduced at full size.
defaults:
  - algorithm: sft
  - model: gpt2
  - data: dolly
data:
  template: alpaca
  max_length: 512
  max_prompt_length: 256
  eval_fraction: 0.07
optimizer:
  lr: 5e-4
  schedule: cosine
  weight_decay: 0.01
train:
  batch_size: 32
  epochs: 3
output_dir: runs/dolly-gpt2/student
