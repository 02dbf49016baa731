# yaml-language-server: $schema=alignlib.schema.json
# alignlib -m sweep.yaml
extends: base.yaml
algorithm: dpo
loss: square # from losses.py
output_dir: runs/sweep
sweep:
  metric: eval/margin
hydra:
  sweeper:
    params:
      optimizer.lr: 3e-6,3e-5
