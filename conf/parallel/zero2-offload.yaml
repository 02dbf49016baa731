zero_stage: 2
tensor_parallel: 1
pipeline: 1
sequence_parallel: 1
expert_parallel: 1
offload_optimizer: cpu
offload_params: none
