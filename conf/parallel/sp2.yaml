zero_stage: 2
sequence_parallel: 2
tensor_parallel: 1
offload_optimizer: none
offload_params: none
