"""From the way that a row gives an image, as a path, bytes or base64, to a file."""

import base64
import hashlib
import io
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import PIL.Image

from alignlib.core.batch import Image
from alignlib.core.storage import atomic_file
from alignlib.data.files import Malformed
from alignlib.data.images import UnusableImage, checked, upright_rgb
from alignlib.data.message_reader import IMAGE_PARTS, IMAGE_SOURCES, holds_messages
from alignlib.data.messages import nested, parsed_cell

STORED = "sha256:"  # opens the name that takes the place of an image's bytes in a row
_STORED_NAME = re.compile(rf"{STORED}([0-9a-f]{{64}})")
# What precedes base64: the header of a data URL, or nothing if the text starts as a PNG, JPEG, GIF or WebP does.
_BEFORE_BASE64 = re.compile(r"data:[\w/+.-]*;base64,|(?=(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[\w+/]{60})")
_REMOTE_URL = re.compile(r"(?!file:)[a-zA-Z][\w+.-]+://")


@dataclass(frozen=True)
class ImageFiles:
    """Finds the file of each image that a row names. Bytes get a file in `store`, so that a row never carries any."""

    store: Path

    def without_bytes(self, row: Mapping[str, Any], column: str | None) -> dict[str, Any]:
        """A raw row in which each embedded image has a stored file's name instead. `column` is that of its images."""
        column = (column or "").lower()
        image_columns = {column, column.partition(".")[0]}  # a dot leads into a column
        result = {}
        for name, value in row.items():
            if str(name).strip().lower() in image_columns:
                result[name] = self._with_stored_names(parsed_cell(value, name), holds_images=True)
            else:
                result[name] = self._with_stored_names(value, holds_images=False)
        return result

    def find(self, source: Any, origin: str) -> Image:
        """The checked image that a cell or a content part names. A relative path starts at the row's own file."""
        while isinstance(source, Mapping):
            source = next((source[key] for key in IMAGE_SOURCES if source.get(key)), None)
        if not isinstance(source, str) or not source.strip():
            raise Malformed(f"an image must be a path or bytes, not {source!r:.60}. Fix the row.")
        if stored := _STORED_NAME.fullmatch(source):
            return checked(self.store / stored[1], "an image in the row")
        if _REMOTE_URL.match(source):
            address = source.partition("?")[0][:100]  # a query may hold a secret
            raise Malformed(f"the image {address} is at a URL, and none is fetched. Download it, and give its path.")
        path = _local_file(source, origin)
        return checked(path.absolute(), f"the image {path}")

    def _with_stored_names(self, value: Any, holds_images: bool) -> Any:
        """A value with its images stored. Bytes and base64 count only in a content part, or with `holds_images`."""
        if isinstance(value, PIL.Image.Image):
            file = io.BytesIO()
            upright_rgb(value).save(file, "PNG", compress_level=1)
            return self._store(file.getvalue())
        if isinstance(value, Mapping):
            holds_images = holds_images or value.get("type") in IMAGE_PARTS
            return {key: self._with_stored_names(inner, holds_images) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._with_stored_names(inner, holds_images) for inner in value]
        if holds_images and isinstance(value, bytes):
            return self._store(value)
        if not isinstance(value, str):
            return value
        if holds_images and (header := _BEFORE_BASE64.match(value)):
            return self._store(_from_base64(value[header.end() :]))
        if ";base64," in value and holds_messages(value):  # a chat in a table's cell
            return self._with_stored_names(nested(value, "a chat"), holds_images)
        return value

    def _store(self, content: bytes) -> str:
        """Writes an image's bytes under their hash, and returns the name that stands for them in a row."""
        path = self.store / hashlib.sha256(content).hexdigest()
        if not (path.exists() and path.read_bytes() == content):
            self.store.mkdir(parents=True, exist_ok=True)
            with atomic_file(path) as unfinished:
                unfinished.write_bytes(content)
        return STORED + path.name


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError as error:
        raise Malformed(f"an image is not valid base64 ({error}). Fix the row.") from error


def _local_file(source: str, origin: str) -> Path:
    """The file at a path, which is looked for beside the row's own file and then in the working directory."""
    name = source.strip()
    if name.startswith("file://"):
        name = unquote(name.removeprefix("file://"))
    path = Path(os.path.expanduser(name))  # `Path.expanduser` would raise for a file name such as ~1.png
    beside = _folder_of(origin) / path
    for candidate in (beside, path):
        if os.path.isfile(candidate):  # unlike `Path.is_file`, it accepts a text that is too long for a path
            return candidate
    raise UnusableImage(f"there is no image {beside!s:.300}. Fix the row, or put the file there.", beside, path)


def _folder_of(origin: str) -> Path:
    """The folder of the file that an origin such as `a/b.jsonl, line 3` names. A hub data set has none."""
    names = [origin[: match.start()] for match in re.finditer(", ", origin)]
    return next((Path(name).parent for name in reversed(names) if Path(name).is_file()), Path())
