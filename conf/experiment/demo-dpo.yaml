# The usual learning rate would show nothing in the demo data's few steps.
optimizer:
  lr: 2e-5
