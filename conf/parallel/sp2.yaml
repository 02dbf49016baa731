zero_stage: 2
tensor_parallel: 1
pipeline: 1
sequence_parallel: 2
expert_parallel: 1
offload_optimizer: none
offload_params: none
