"""What a run keeps on disk: its folder, its checkpoints, its results, and a sweep's list of jobs."""
