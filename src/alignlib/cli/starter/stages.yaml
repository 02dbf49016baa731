# yaml-language-server: $schema=alignlib.schema.json
# alignlib stages.yaml
# The same command again skips the stages that have finished, and resumes the one that has not.
extends: base.yaml
output_dir: runs/stages
stages:
  sft:
    algorithm: sft
    optimizer.lr: 1e-4
  reward:
    algorithm: reward-model
    model: stage:sft
  ppo:
    algorithm: ppo
    model: stage:sft
    reward: model
    reward_model: stage:reward
    sampling.max_new_tokens: 16
    optimizer.lr: 3e-5
