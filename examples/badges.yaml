# SmolVLM-256M learns whose badge a picture shows. docs/models.md has the results.
#   python examples/badges.py data/badges
#   alignlib examples/badges.yaml
model: smolvlm-256m-instruct
model.lora.rank: 8
data.path: ../data/badges/train.jsonl
data.eval_path: ../data/badges/test.jsonl
data.image_kwargs.do_image_splitting: false  # one tile, not 17
eval.metrics: [exact-match]
eval.sampling.greedy: true
eval.sampling.max_new_tokens: 6
checkpoint.at_end: false

stages:  # each starts from the untrained model
  sft:
    algorithm: sft
    train.batch_size: 4
    train.max_steps: 20
    optimizer.lr: 5.0e-4
  grpo:
    algorithm: grpo
    reward: exact-match
    sampling.max_new_tokens: 6
    train.batch_size: 4
    train.max_steps: 20
    optimizer.lr: 3.0e-4
