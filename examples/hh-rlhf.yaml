# The three stages of RLHF, at a size for two cores. Each takes its own share of the prompts.
data: hh-rlhf
data.shares: [2, 4, 4]
data.max_length: 256
data.eval_fraction: 0.2
output_dir: ../runs/hh-rlhf
stages:
  sft:
    algorithm: sft
    model: distilgpt2
    data.eval_limit: 64
    optimizer.lr: 1e-4
    train.max_steps: 20
  reward-model:
    algorithm: reward-model
    model: stage:sft
    data.eval_limit: 256
    loss.centring: 0.01
    optimizer.schedule: linear
    train.max_steps: 60
  ppo: # the critic starts as a copy of the reward model
    algorithm: ppo
    algorithm.score.scaling: mean-std
    model: stage:sft
    reward: model
    reward_model: stage:reward-model
    data:
      max_prompt_length: 64
      eval_limit: 64
    optimizer.lr: 3e-5
    train.max_steps: 20
