"""LongRoPE, under which a row past the model's original length is rotated by other frequencies from its first token.

transformers chooses between the two sets by the longest row of a pass. Here each row chooses by its own length.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from alignlib.core.errors import UserError
from alignlib.models.forwards import Forward, Stage, through, wrap_forward


def switch_length(config: Any) -> int | None:
    """The longest row that takes the short frequencies, or None for a model with one set."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for own in (rope, *rope.values()):  # each kind of layer may have its own
        if isinstance(own, dict) and own.get("rope_type") == "longrope":
            return own["original_max_position_embeddings"]
    return None


def check_one_side(config: Any, path: str, prompt: int, end: int) -> None:
    """Refuses to sample a row that may cross the switch. Training would rotate all of it in another way."""
    if (switch := switch_length(config)) and prompt <= switch < end:
        raise UserError(
            f"{path} changes its RoPE for rows past {switch} tokens, so a response that crosses that length would be "
            f"sampled from another model than is trained. A prompt of {prompt} tokens could grow to {end}. Keep "
            f"data.max_prompt_length and sampling.max_new_tokens within {switch} together."
        )


def rotate_by_row(decoder: nn.Module, switch: int, current: Callable[[], Tensor | None]) -> None:
    """`current` says which tokens of the running pass are of long rows, in a shape that fits [rows, tokens]."""
    for module in decoder.modules():
        if "longrope" in str(getattr(module, "rope_type", "")):
            wrap_forward(module, Stage.ROWS, through(_rotation, switch, current))


def _rotation(
    switch: int, current: Callable[[], Tensor | None], forward: Forward, x: Tensor, position_ids: Tensor, *others: Any
) -> Any:
    if (is_long := current()) is None:
        return forward(x, position_ids, *others)
    short = forward(x, position_ids.clamp(max=switch - 1), *others)
    long = forward(x, nn.functional.pad(position_ids, (0, 1), value=switch), *others)
    return tuple(torch.where(is_long[..., None], far[..., :-1, :], near) for far, near in zip(long, short, strict=True))
