zero_stage: 2
tensor_parallel: 2
offload_optimizer: none
offload_params: none
