# SmolLM2-135M-Instruct learns to use a calculator: `alignlib examples/calculator.yaml`. docs/agents.md has the results.
data.system: You are a helpful assistant.
checkpoint.at_end: false

stages:
  sft:
    algorithm: sft
    model: smollm2-135m-instruct
    data.path: calculator/demonstrations.jsonl
    train.batch_size: 4
    train.epochs: 1
    optimizer.lr: 1.5e-4
  grpo:
    algorithm: grpo
    model: stage:sft
    data.path: calculator/train.jsonl
    data.eval_path: calculator/held-out.jsonl
    environment: tools
    environment.tools: [calculator/tools.py:calculate]
    environment.max_turns: 3
    environment.max_context: 512
    reward: number
    sampling.max_new_tokens: 64
    train.batch_size: 4
    train.max_steps: 8
    optimizer.lr: 1.0e-5
