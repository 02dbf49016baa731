# Each preset sets all of these keys, so that it replaces the layout of a file or a resumed run.
zero_stage: auto
tensor_parallel: 1
pipeline: 1
sequence_parallel: 1
expert_parallel: 1
offload_optimizer: none
offload_params: none
