zero_stage: auto
