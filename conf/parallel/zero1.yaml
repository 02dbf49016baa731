zero_stage: 1
tensor_parallel: 1
pipeline: 1
sequence_parallel: 1
expert_parallel: 1
offload_optimizer: none
offload_params: none
