"""Writing the files of a team's repository."""


def write(path, text):
    """Writes a file, making its folders, and returns its path as a command's word."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return str(path)
