"""Image files: checking each one when the data is read, and decoding it again for a pass of the model."""

import hashlib
import io
from collections.abc import Sequence
from pathlib import Path

import PIL.Image
import PIL.ImageOps

from alignlib.core.batch import Image
from alignlib.core.errors import UserError, first_line
from alignlib.data.files import Malformed

MOST_PIXELS = 50_000_000
MOST_BYTES = 2**28
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")  # not all of Pillow's: some start another program


class UnusableImage(Malformed):
    """An image that is missing or broken. A change to any of the `files` might cure that."""

    def __init__(self, message: str, *files: Path) -> None:
        super().__init__(message)
        self.files = [str(file.absolute()) for file in files]


def checked(path: Path, name: str) -> Image:
    """The image in a file, which errors call `name`. It is decoded whole, since a truncated file has a valid header."""
    try:
        if (size := path.stat().st_size) > MOST_BYTES:
            raise Malformed(f"{name} has {size:,} bytes, and may have {MOST_BYTES:,}. Scale it down.")
        content = path.read_bytes()
        return Image(hashlib.sha256(content).hexdigest(), str(path), _decoded(content, name).size)
    except Malformed as error:
        raise UnusableImage(str(error), path) from error
    except PIL.UnidentifiedImageError as error:
        raise UnusableImage(f"{name} is broken, or is none of {', '.join(FORMATS)}. Replace it.", path) from error
    except (OSError, SyntaxError, ValueError) as error:
        raise UnusableImage(f"{name} cannot be read ({first_line(error)}). Replace it.", path) from error


def opened(image: Image) -> PIL.Image.Image:
    """The pixels of an image that has been checked. One with no path is a blank image of its size."""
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
    """A stand-in of this width and height. It is a gradient, as some models take a tile of one colour for padding."""
    width, height = size
    return PIL.Image.linear_gradient("L").resize((width, height)).convert("RGB")


def upright_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    """A picture turned as its EXIF data says and converted to RGB, as transformers' `load_image` gives it."""
    return PIL.ImageOps.exif_transpose(picture).convert("RGB")


def _decoded(content: bytes, name: str) -> PIL.Image.Image:
    too_large = Malformed(f"{name} has more than {MOST_PIXELS:,} pixels. Scale it down.")
    try:
        picture = PIL.Image.open(io.BytesIO(content), formats=FORMATS)
    except PIL.Image.DecompressionBombError as error:
        raise too_large from error
    if picture.width * picture.height > MOST_PIXELS:
        raise too_large
    return upright_rgb(picture)
