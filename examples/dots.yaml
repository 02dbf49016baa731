# SmolVLM-256M learns to count the dots in a picture. docs/models.md has the results.
#   python examples/dots.py data/dots
#   alignlib examples/dots.yaml
model: smolvlm-256m-instruct
model.lora.rank: 8
data.path: ../data/dots/train.jsonl
data.eval_path: ../data/dots/test.jsonl
data.image_kwargs.do_image_splitting: false  # one tile, not 17
eval.metrics: [exact-match]
eval.sampling.greedy: true
eval.sampling.max_new_tokens: 4
checkpoint.at_end: false

stages:  # each starts from the untrained model
  sft:
    algorithm: sft
    train.batch_size: 4
    train.max_steps: 20
    optimizer.lr: 3.0e-4
  grpo:
    algorithm: grpo
    reward: exact-match
    sampling.max_new_tokens: 4
    train.batch_size: 4
    train.max_steps: 20
    optimizer.lr: 3.0e-4
