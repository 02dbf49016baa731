zero_stage: 3
