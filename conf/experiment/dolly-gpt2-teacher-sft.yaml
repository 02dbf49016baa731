# The 1.5B teacher of both papers. Not yet reproduced at full size.
defaults:
  - dolly-gpt2-student-sft
  - model: gpt2-xl
optimizer:
  lr: 5e-5
train:
  epochs: 10
output_dir: runs/dolly-gpt2/teacher
