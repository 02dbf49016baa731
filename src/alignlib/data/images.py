"""A row's images as files: finding them, checking them, and opening them."""

import base64
import binascii
import hashlib
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import PIL.Image
import PIL.ImageOps

from alignlib.core.batch import Image
from alignlib.core.errors import UserError, first_line
from alignlib.core.storage import atomic_file
from alignlib.data.cells import looks_nested
from alignlib.data.files import Malformed
from alignlib.data.message_reader import IMAGE_PARTS, IMAGE_SOURCES, holds_messages
from alignlib.data.messages import nested

MOST_PIXELS = 50_000_000
MOST_BYTES = 2**28
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")  # not all of Pillow's: some start another program
STORED = "sha256:"  # opens the name that takes the place of an image's bytes in a row
_STORED_NAME = re.compile(rf"{STORED}([0-9a-f]{{64}})")
# A data URL, or the bare base64 of a PNG, JPEG, GIF or WebP.
_BASE64 = re.compile(r"data:[\w/+.-]*;base64,|(?=(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[\w+/]{60})")


@dataclass(frozen=True)
class ImageFiles:
    """Finds the file of each image that a row names. Bytes get a file in `store`, so that a row never carries any."""

    store: Path

    def without_bytes(self, row: Mapping[str, Any], column: str | None) -> dict[str, Any]:
        """A raw row in which each image that it held has a name instead. `column` is that of its images."""
        column = (column or "").lower()
        names = {column, column.partition(".")[0]}
        return {name: self._stored(value, str(name).strip().lower() in names) for name, value in row.items()}

    def find(self, source: Any, origin: str) -> Image:
        """The checked image that a cell or a content part names. A relative path starts at the row's own file."""
        while isinstance(source, Mapping):
            source = next((source[key] for key in IMAGE_SOURCES if source.get(key)), None)
        if not isinstance(source, str) or not source.strip():
            raise Malformed(f"an image must be a path or bytes, not {source!r:.60}. Fix the row.")
        if stored := _STORED_NAME.fullmatch(source):
            return _checked(self.store / stored[1], "an image in the row")
        if re.match(r"(?!file:)[a-zA-Z][\w+.-]+://", source):
            address = source.partition("?")[0][:100]
            raise Malformed(f"the image {address} is at a URL, and none is fetched. Download it, and give its path.")
        path = Path(source.strip().removeprefix("file://")).expanduser()
        beside = _folder_of(origin) / path
        try:
            found = next((each for each in (beside, path) if each.is_file()), None)
        except (OSError, ValueError):  # too long for a path
            found = None
        if not found:
            raise Malformed(f"there is no image {beside!s:.300}. Fix the row, or put the file there.")
        return _checked(found.absolute(), f"the image {found}")

    def _stored(self, value: Any, is_image: bool) -> Any:
        if isinstance(value, PIL.Image.Image):
            file = io.BytesIO()
            PIL.ImageOps.exif_transpose(value).convert("RGB").save(file, "PNG", compress_level=1)
            return self._store(file.getvalue())
        if isinstance(value, Mapping):
            is_image = is_image or value.get("type") in IMAGE_PARTS
            return {key: self._stored(inner, is_image) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._stored(inner, is_image) for inner in value]
        if is_image and isinstance(value, bytes):
            return self._store(value)
        if is_image and isinstance(value, str) and (opening := _BASE64.match(value)):
            try:
                return self._store(base64.b64decode(value[opening.end() :]))
            except binascii.Error as error:
                raise Malformed(f"an image is not valid base64 ({error}). Fix the row.") from error
        if is_image and isinstance(value, str) and (looks_nested(value) or value.startswith("[")):  # a table's cell
            return self._stored(nested(value, "a cell of images"), is_image)
        if isinstance(value, str) and ";base64," in value and holds_messages(value):
            return self._stored(nested(value, "a chat"), is_image)
        return value

    def _store(self, content: bytes) -> str:
        path = self.store / hashlib.sha256(content).hexdigest()
        if not (path.exists() and path.read_bytes() == content):
            self.store.mkdir(parents=True, exist_ok=True)
            with atomic_file(path) as unfinished:
                unfinished.write_bytes(content)
        return STORED + path.name


def _folder_of(origin: str) -> Path:
    """The folder of the file that an origin such as `a/b.jsonl, line 3` names. A hub data set has none."""
    names = [origin[: match.start()] for match in re.finditer(", ", origin)]
    return next((Path(name).parent for name in reversed(names) if Path(name).is_file()), Path())


def _checked(path: Path, name: str) -> Image:
    """Decodes the whole image once, since a file that is cut short has a sound header."""
    try:
        if (size := path.stat().st_size) > MOST_BYTES:
            raise Malformed(f"{name} has {size:,} bytes, and may have {MOST_BYTES:,}. Scale it down.")
        content = path.read_bytes()
        return Image(hashlib.sha256(content).hexdigest(), str(path), _decoded(content, name).size)
    except PIL.UnidentifiedImageError as error:
        raise Malformed(f"{name} is broken, or is none of {', '.join(FORMATS)}. Replace it.") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise Malformed(f"{name} cannot be read ({first_line(error)}). Replace it.") from error


def _decoded(content: bytes, name: str) -> PIL.Image.Image:
    """The image upright and in RGB, as transformers' `load_image` gives it."""
    too_large = Malformed(f"{name} has more than {MOST_PIXELS:,} pixels. Scale it down.")
    try:
        picture = PIL.Image.open(io.BytesIO(content), formats=FORMATS)
    except PIL.Image.DecompressionBombError as error:
        raise too_large from error
    if picture.width * picture.height > MOST_PIXELS:
        raise too_large
    return PIL.ImageOps.exif_transpose(picture).convert("RGB")


def opened(image: Image) -> PIL.Image.Image:
    """The pixels of an image that has been checked."""
    if not image.path:
        return blank_image(image.size)
    try:
        content = Path(image.path).read_bytes()
    except OSError as error:
        raise UserError(f"The image {image.path} can no longer be read ({error.strerror}). Restore it.") from error
    if hashlib.sha256(content).hexdigest() != image.digest:
        raise UserError(f"The image {image.path} has changed since the data was read. Restore it.")
    return _decoded(content, image.path)


def blank_image(size: Sequence[int]) -> PIL.Image.Image:
    """A gradient, since some models take a tile of one colour for padding."""
    return PIL.Image.linear_gradient("L").resize((size[0], size[1])).convert("RGB")
