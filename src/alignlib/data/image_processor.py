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

BLANK = Image("blank", "", (64, 64))  # it has no path, so `opened` draws it
_GAP = "\ue000"  # stands for the text around the images, so that rows whose images have the same sizes share one call
_PER_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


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
        """Loads the processor of the model in `folder`. `kwargs` are the values of `data.image_kwargs`."""
        from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

        processor = _without_video(PROCESSOR_MAPPING[type(config)], folder)
        saved = processor.image_processor
        known = saved.valid_kwargs.__annotations__
        for name in kwargs.keys() - known.keys():
            key = f"data.image_kwargs.{name}"
            raise Problem(key, f"{key} is not a setting of the model's image processor. {suggest(name, known)}")
        if kwargs:
            processor.image_processor = type(saved).from_dict(saved.to_dict() | dict(kwargs))
        return cls(processor)

    @functools.cached_property
    def settings(self) -> str:
        """The settings that an image's tokens depend on, as a text that can serve as a key."""
        own = sorted((name, value) for name, value in vars(self.processor).items() if isinstance(value, int | str))
        return self.processor.image_processor.to_json_string() + ascii(own)

    def expanded(self, texts: Sequence[str], images: Sequence[Image]) -> list[str]:
        """The consecutive texts of a row, with each placeholder written out as its image's tokens."""
        # The processor gets the placeholders with a gap for each piece of text. The pieces then go back into the gaps.
        split_texts = [text.split(self.placeholder) for text in texts]
        skeletons = (self.placeholder.join(_GAP if piece else "" for piece in pieces) for pieces in split_texts)
        written, _ = self._measured(_GAP.join(skeletons), _sizes(images))
        between_gaps = iter(written.split(_GAP))
        results = []
        for pieces in split_texts:
            text = next(between_gaps)
            for piece in filter(None, pieces):
                text += piece + next(between_gaps)
            results.append(text)
        return results

    def shape(self, images: Sequence[Image]) -> Shape:
        """The tokens and grids of these images in a row that has no other text. No file is opened."""
        _, shape = self._measured(self._placeholders(images), _sizes(images))
        return shape

    def pixels(self, rows: Sequence[Sequence[Image]]) -> dict[str, Any]:
        """The model's arguments for the images of some rows, without any that have an entry for each token."""
        pictures = [[opened(image) for image in images] for images in rows]
        made = self._call(self.processor, [self._placeholders(images) for images in rows], pictures)
        return {name: value for name, value in made.items() if name not in _PER_TOKEN_INPUTS}

    def _placeholders(self, images: Sequence[Image]) -> str:
        return "".join(f"{self.placeholder} " for _ in images)

    def _measure(self, text: str, sizes: tuple[tuple[int, ...], ...]) -> tuple[str, Shape]:
        """The text that the processor hands to its tokenizer, and what it returns, for blank images of these sizes."""
        recording = copy.copy(self.processor)
        recording.tokenizer = _RecordingTokenizer(self.processor.tokenizer)
        try:
            made = self._call(recording, [text], [[blank_image(size) for size in sizes]])
        except (ValueError, IndexError, StopIteration) as error:
            raise Malformed(f"the model's processor refuses its images: {first_line(error)}") from error
        grids = {name: value for name, value in made.items() if name.endswith("grid_thw")}
        return recording.tokenizer.text, Shape(made["input_ids"][0].tolist(), grids)

    @staticmethod
    def _call(processor: Any, texts: list[str], pictures: list[list[Any]]) -> Any:
        padding = {"padding": True} if len(texts) > 1 else {}
        return processor(text=texts, images=pictures, add_special_tokens=False, return_tensors="pt", **padding)


def _sizes(images: Sequence[Image]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(image.size) for image in images)


class _RecordingTokenizer:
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
