"""Reading a source with no config and no tokenizer, for the tests of files and folders."""

from alignlib.data.files import RepeatedHeader
from alignlib.data.settings import Columns, Source
from alignlib.data.sources import Reader


def reader(path, split="train", subset=None, for_training=True, as_document=False, **columns):
    source = Source(str(path), subset, split, columns=Columns(**columns))
    return Reader(source, "data.path", as_document, for_training=for_training)


def raw_rows(path, **settings):
    """A source's rows, without their origins and the marks of repeated headers."""
    return [row for _, row in reader(path, **settings).rows() if not isinstance(row, RepeatedHeader)]


def written(path, text):
    """Writes a text exactly, with any folders above it, and returns the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path
