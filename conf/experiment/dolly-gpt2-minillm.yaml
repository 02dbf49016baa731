# MiniLLM from 1.5B to 120M. Not yet reproduced at full size. The paper also mixes in OpenWebText: set pretrain.path.
defaults:
  - algorithm: minillm-kd
  - data: dolly
model:
  path: runs/dolly-gpt2/student/model
teacher:
  path: runs/dolly-gpt2/teacher/model
data:
  max_length: 512
  max_prompt_length: 256
  eval_fraction: 0.07
sampling:
  max_new_tokens: 256
buffer:
  epochs: 4
  mini_batch_size: 64
optimizer:
  lr: 5e-6
  weight_decay: 0.01
train:
  batch_size: 256
  max_steps: 313 # of 16 updates each, so about 5,000
eval:
  every: 30
  metrics: [rouge-l]
checkpoint:
  best: eval/rouge_l
output_dir: runs/dolly-gpt2/minillm
