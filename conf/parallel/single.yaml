# Plain torch in one process.
zero_stage: null
