# DistiLLM from 1.5B to 120M. Not yet reproduced at full size. The paper also mixes in OpenWebText: set pretrain.path.
defaults:
  - algorithm: distillm
  - data: dolly
model:
  path: runs/dolly-gpt2/student/model
teacher:
  path: runs/dolly-gpt2/teacher/model
data:
  max_length: 512
  max_prompt_length: 256
  eval_fraction: 0.07
algorithm:
  validate_every: 400 # about an epoch
sampling:
  max_new_tokens: 256
optimizer:
  lr: 5e-4
  schedule: cosine
  weight_decay: 0.01
train:
  batch_size: 32
  epochs: 20
eval:
  every: 400
  metrics: [rouge-l]
checkpoint:
  best: eval/rouge_l
output_dir: runs/dolly-gpt2/distillm
