"""Looking at what a run has left in its folder."""


def checkpoint_names(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())
