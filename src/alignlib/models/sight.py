"""Giving a vision-language model the images of a packed pass.

The model's own forward pass runs its tower once, on all the pass's images, and puts their embeddings at the tokens that
stand for them. What it would work out for a batch of one row each is worked out here: positions, and who sees whom.
"""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy
import torch
from torch import Tensor

from alignlib.core.batch import Image
from alignlib.core.errors import RunError
from alignlib.core.transfers import to_device
from alignlib.data.image_processor import BLANK, ImageProcessor
from alignlib.models.kernels.attention import Mutual, Spans
from alignlib.models.stretches import Stretch

MutualIn = Literal["no layer", "every layer", "layers with a window"]


@dataclass(frozen=True)
class Sight:
    """How one model reads images. `ModelSource.sight` has it, once it has passed the trial in `probing.py`."""

    processor: ImageProcessor
    token: int  # the id that an image's embeddings take the place of
    mutual_in: MutualIn = "no layer"  # where the tokens of an image also see its later ones

    @cached_property
    def blank(self) -> Stretch:
        """A row with one small image, for a rank that must run the tower because others do."""
        return Stretch(self.processor.shape([BLANK]).ids, images=(BLANK,))

    def has_all(self, tokens: Sequence[int], images: Sequence[Image]) -> bool:
        """Whether every token of the images is among these."""
        return tokens.count(self.token) >= self._count(images)

    def mutual(self, stretches: Sequence[Stretch]) -> Mutual:
        if self.mutual_in == "no layer":
            return Mutual()
        return Mutual([self._spans(each) for each in stretches], self.mutual_in == "every layer")

    def shift(self, trunk: Any, prompt: Sequence[int], images: tuple[Image, ...]) -> int:
        """What the position of a token after this prompt has more than its index. Under M-RoPE it is negative."""
        return int(self._positions(trunk, Stretch([*prompt, 0], 0, images))[..., -1].max()) - len(prompt)

    @contextmanager
    def inputs(self, trunk: Any, stretches: Sequence[Stretch], device: torch.device) -> Iterator[dict[str, Any]]:
        """Yields the trunk's arguments for these stretches, to be used within the block."""
        ids = numpy.concatenate([numpy.array(each.tokens[each.start :], numpy.int64) for each in stretches])
        is_image = numpy.concatenate([self._is_image(each)[each.start :] for each in stretches])
        positions = torch.cat([self._positions(trunk, each)[..., each.start :] for each in stretches], dim=-1)
        inputs = {"position_ids": positions}
        is_stray = numpy.zeros_like(is_image)
        if shown := [each.images for each in stretches if each.images and not each.start]:
            inputs |= self.processor.pixels(shown)
            # A model can sample the image's token, and would then count it as a part of an image.
            is_stray = (ids == self.token) & ~is_image
        inputs["input_ids"] = torch.from_numpy(numpy.where(is_stray, int(self.token == 0), ids))[None]
        embedding = trunk.get_input_embeddings()
        dtype = embedding.weight.dtype
        inputs = {name: _moved(value, device, dtype) for name, value in inputs.items()}
        if not is_stray.any():
            yield inputs
            return
        strays, first = to_device(torch.from_numpy(is_stray), device), int(is_image.argmax())

        def embed_as_the_token(_: Any, given: tuple[Tensor, ...]) -> tuple[Tensor]:
            return (torch.where(strays, given[0][:, first], given[0]),)  # as whatever the model has made of it

        with embedding.register_forward_pre_hook(embed_as_the_token):
            yield inputs

    def _count(self, images: Sequence[Image]) -> int:
        return self.processor.shape(images).ids.count(self.token) if images else 0

    def _is_image(self, stretch: Stretch) -> numpy.ndarray:
        """[tokens], from the row's first. Any further ones of the image's token were sampled."""
        is_token, count = numpy.array(stretch.tokens) == self.token, self._count(stretch.images)
        if is_token.sum() < count:
            raise RunError(
                f"A row has {is_token.sum()} tokens for {stretch.images[0].path} and any other images, and this model "
                f"needs {count}. Every model of a run must have the same image processor."
            )
        return is_token & (is_token.cumsum() <= count)

    def _spans(self, stretch: Stretch) -> Spans:
        edges = numpy.diff(self._is_image(stretch), prepend=False, append=False).nonzero()[0].tolist()
        return list(itertools.pairwise(edges))[::2]

    def _positions(self, trunk: Any, stretch: Stretch) -> Tensor:
        """[1, tokens] from the row's first, or under M-RoPE [axes, 1, tokens]."""
        counted = torch.arange(len(stretch.tokens))[None]
        if not hasattr(trunk, "get_rope_index"):
            return counted
        if not stretch.images:
            return counted.expand(len(self._positions(trunk, self.blank)), 1, -1)
        known = self.processor.shape(stretch.images).grids | {
            "mm_token_type_ids": torch.from_numpy(self._is_image(stretch))[None].int()
        }
        taken = inspect.signature(trunk.get_rope_index).parameters
        options = {name: value for name, value in known.items() if name in taken}
        return trunk.get_rope_index(torch.tensor([stretch.tokens]), **options)[0]


def _moved(value: Any, device: torch.device, dtype: torch.dtype) -> Any:
    if not isinstance(value, Tensor):
        return value
    return to_device(value.to(dtype) if value.is_floating_point() else value, device)
