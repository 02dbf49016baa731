"""One rank's work: the run's plan, its models, the trainer's context, the loop and the other jobs."""
