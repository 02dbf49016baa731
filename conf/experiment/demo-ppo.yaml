# PPO's own defaults are made for thousands of steps, and would show nothing in the demo data's twenty.
# These values replace them whenever data.path is the demo data. Any that you set yourself still win.
algorithm:
  score:
    scaling: mean-std
optimizer:
  lr: 5e-5
sampling:
  max_new_tokens: 16
