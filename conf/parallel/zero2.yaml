zero_stage: 2
