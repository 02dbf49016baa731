zero_stage: 1
