# Each preset sets all four of these keys, so that it replaces the layout of a file or a resumed run.
zero_stage: auto
tensor_parallel: 1
offload_optimizer: none
offload_params: none
