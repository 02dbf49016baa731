"""What a run keeps on disk: its folder, its checkpoints, its results and stored model outputs."""
