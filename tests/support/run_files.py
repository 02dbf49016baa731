"""Looking at what a run has left in its folder."""


def checkpoint_names(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def snapshot(folder):
    """Every name under a folder, with a file's content or a link's target."""

    def content(path):
        return path.readlink() if path.is_symlink() else path.read_bytes() if path.is_file() else None

    return {str(path.relative_to(folder)): content(path) for path in folder.rglob("*")}
