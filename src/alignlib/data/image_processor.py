"""A model's own processor, asked for the two things that are needed of it: an image's tokens, and its pixels."""

import copy
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from alignlib.core.batch import Image
from alignlib.core.errors import Problem, first_line, suggest
from alignlib.data.files import Malformed
from alignlib.data.images import blank_image, opened

BLANK = Image("blank", "", (64, 64))
_GAP = "\ue000"  # stands for the text around the images, so that rows with like images share one call


class Shape(NamedTuple):
    """What a processor makes of some images, as far as it follows from their sizes."""

    ids: list[int]
    grids: dict[str, Any]  # its small tensors, such as `image_grid_thw`


class ImageProcessor:
    """Wraps transformers' processor of a vision-language model."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self.placeholder = str(processor.image_token)  # what a chat template writes for an image
        self._measured = functools.lru_cache(4096)(self._measure)

    @classmethod
    def load(cls, folder: Path, config: Any, kwargs: Mapping[str, Any]) -> "ImageProcessor":
        """`kwargs` are the values of `data.image_kwargs`."""
        from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

        processor = _without_video(PROCESSOR_MAPPING[type(config)], folder)
        settings, known = processor.image_processor.to_dict(), processor.image_processor.valid_kwargs.__annotations__
        for name in kwargs.keys() - known.keys():
            key = f"data.image_kwargs.{name}"
            raise Problem(key, f"{key} is not a setting of the model's image processor. {suggest(name, known)}")
        if kwargs:
            processor.image_processor = type(processor.image_processor).from_dict(settings | dict(kwargs))
        return cls(processor)

    @functools.cached_property
    def settings(self) -> str:
        """All that an image's tokens depend on, for the names of caches."""
        own = sorted((name, value) for name, value in vars(self.processor).items() if isinstance(value, int | str))
        return self.processor.image_processor.to_json_string() + ascii(own)

    def expanded(self, texts: Sequence[str], images: Sequence[Image]) -> list[str]:
        """The consecutive texts of a row, with each placeholder written out as its image's tokens."""
        parts = [text.split(self.placeholder) for text in texts]
        skeleton = _GAP.join(self.placeholder.join(_GAP if part else "" for part in own) for own in parts)
        between = iter(self._measured(skeleton, _sizes(images))[0].split(_GAP))
        results = []
        for own in parts:
            results.append(next(between) + "".join(part + next(between) for part in own if part))
        return results

    def shape(self, images: Sequence[Image]) -> Shape:
        return self._measured(self._apart(images), _sizes(images))[1]

    def pixels(self, rows: Sequence[Sequence[Image]]) -> dict[str, Any]:
        """The model's arguments for the images of some rows, without any that have an entry for each token."""
        pictures = [[opened(image) for image in images] for images in rows]
        made = self._call(self.processor, [self._apart(images) for images in rows], pictures)
        return {name: value for name, value in made.items() if name not in _OF_TOKENS}

    def _apart(self, images: Sequence[Image]) -> str:
        return "".join(f"{self.placeholder} " for _ in images)

    def _measure(self, text: str, sizes: tuple[tuple[int, ...], ...]) -> tuple[str, Shape]:
        """The text that the processor hands to its tokenizer, and what it returns, for blank images of these sizes."""
        listening = copy.copy(self.processor)
        listening.tokenizer = _Listening(self.processor.tokenizer)
        try:
            made = self._call(listening, [text], [[blank_image(size) for size in sizes]])
        except (ValueError, IndexError, StopIteration) as error:
            raise Malformed(f"the model's processor refuses its images: {first_line(error)}") from error
        grids = {name: value for name, value in made.items() if name.endswith("grid_thw")}
        return listening.tokenizer.text, Shape(made["input_ids"][0].tolist(), grids)

    @staticmethod
    def _call(processor: Any, texts: list[str], pictures: list[list[Any]]) -> Any:
        padding = {"padding": True} if len(texts) > 1 else {}
        return processor(text=texts, images=pictures, add_special_tokens=False, return_tensors="pt", **padding)


_OF_TOKENS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


def _sizes(images: Sequence[Image]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(image.size) for image in images)


class _Listening:
    """A tokenizer that remembers the text of its last call. A processor has no other way to give that out."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.text = tokenizer, ""

    def __call__(self, text: Any = None, **options: Any) -> Any:
        self.text = text if isinstance(text, str) else text[0]
        return self._tokenizer(text, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)


def _without_video(kind: Any, folder: Path) -> Any:
    """A processor of this class. It is given no video processor, since those need torchvision."""
    if "video_processor" not in kind.get_attributes():
        return kind.from_pretrained(folder, trust_remote_code=False)
    unchecked: Any = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked.from_pretrained(folder, trust_remote_code=False, video_processor=_NoVideo())


class _NoVideo(dict):
    """Stands in for a video processor. It is a dict, since a processor writes its parts out as JSON."""

    model_input_names = ()
