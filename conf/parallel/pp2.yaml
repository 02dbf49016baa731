zero_stage: 1
pipeline: 2
tensor_parallel: 1
offload_optimizer: none
offload_params: none
