"""How long a row may be, and how a longer one is cut."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from alignlib.core.batch import Row
from alignlib.data.messages import Unusable
from alignlib.data.template import Template

KEPT_ENDING = 16  # tokens after a prompt's images, enough for those that ask for the reply
NO_ROOM = "whose images do not fit the limits, and are never cut (data.max_length, data.image_kwargs)"


@dataclass(frozen=True)
class Limits:
    """The most tokens in a whole `row`, and in its `prompt`. A run derives them from its settings and its models.

    Cache names hash this class's `repr`, so a new or renamed field would orphan users' caches.
    """

    row: float = math.inf
    prompt: float = math.inf

    def exceeded(self, rows: Sequence[Row]) -> str | None:
        """Why the rows are too long, as words that complete "Dropped 3 rows ...", or None if they fit."""
        if any(len(row.prompt) > self.prompt for row in rows):
            return f"with a prompt of more than {self.prompt} tokens (data.max_prompt_length, data.max_length)"
        return f"of more than {self.row} tokens (data.max_length)" if max(map(len, rows)) > self.row else None

    def cut(self, rows: Sequence[Row], template: Template, image_token: int | None = None) -> list[Row]:
        """Cuts rows that share a prompt to the limits, so that they still share it.

        The prompt is cut first, but keeps at least half of the row's limit. The responses are cut to what remains.
        Only text is cut, so a row whose images do not fit is `Unusable`.
        """
        prompt = rows[0].prompt
        longest_response = max(len(row.response) for row in rows)
        room = self.row if math.isinf(self.row) else max(self.row - longest_response, self.row // 2)
        if len(prompt) > (size := min(self.prompt, room)):
            if image_token is not None and rows[0].images and image_token in prompt:
                most = min(self.prompt, self.row - 1)
                prompt = _cut_around_images(prompt, int(size), int(most), template, image_token)
            else:
                prompt = _cut_prompt(prompt, int(size), template)
        cut = [self.cut_response(replace(row, prompt=prompt)) for row in rows]
        for row, whole in zip(cut, rows, strict=True):
            if row.images and image_token in whole.response[len(row.response) :]:  # an image of a later turn
                raise Unusable(NO_ROOM)
        return cut

    def cut_response(self, row: Row) -> Row:
        """Cuts a response's end to fit the row's limit. It then has no stop token, since it has not ended."""
        if len(row) <= self.row:
            return row
        end = int(self.row) - len(row.prompt)
        # A cut inside an ignored span moves back to its start, so that the row ends in a target.
        end = next((start for start, stop in row.ignored if start < end <= stop), end)
        ignored = [span for span in row.ignored if span[1] < end]
        return replace(row, response=row.response[:end], stopped=False, ignored=ignored)


def _cut_around_images(ids: list[int], size: int, most: int, template: Template, image_token: int) -> list[int]:
    """Cuts a prompt to `size` tokens: first the text before its images, and then the start of the text after them.

    The images, any text between them and the prompt's ending always stay, for which it may keep up to `most` tokens.
    """
    special = template.encoder.special_ids
    start = ids.index(image_token)
    end = len(ids) - ids[::-1].index(image_token)
    while start and ids[start - 1] in special:  # the marks around an image belong to it
        start -= 1
    while end < len(ids) and ids[end] in special:
        end += 1
    opening = ids[:1] if start and ids[0] == template.tokenizer.bos_token_id else []
    before, images, after = ids[len(opening) : start], ids[start:end], ids[end:]
    needed = len(opening) + len(images) + min(len(after), KEPT_ENDING)
    if needed > most:
        raise Unusable(NO_ROOM)
    room = max(size, needed) - len(opening) - len(images)
    after = _last(after, room)
    return opening + _last(before, room - len(after)) + images + after


def _last(ids: list[int], count: int) -> list[int]:
    """The last `count` ids. Unlike `ids[-count:]`, it is empty for a count of 0."""
    return ids[max(len(ids) - count, 0) :]


def _cut_prompt(ids: list[int], size: int, template: Template) -> list[int]:
    """Cuts a prompt to `size` tokens.

    A causal model keeps BOS and the end, which asks for the reply. An encoder keeps the start, which names the task.
    """
    if template.encoder_decoder:
        closing = template.encoder.closing[: size - 1]
        return ids[: size - len(closing)] + closing
    opening = ids[:1] if size > 1 and ids[0] == template.tokenizer.bos_token_id else []
    return opening + ids[len(ids) - size + len(opening) :]
