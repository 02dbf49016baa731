"""Which rows decode next, and in which pages of the cache. It depends on their tokens alone, never on timing."""

import itertools
from collections import deque
from dataclasses import dataclass, field

import numpy

from alignlib.core.batch import Image
from alignlib.generation.pages import Pages


@dataclass(eq=False)
class Draft:
    """A request's row while it is being written.

    The cache holds all its tokens but the last. A decoding step runs that one, and draws the next.
    """

    number: int  # among the sampler's requests
    prompt: list[int]
    limit: int  # on the response's tokens
    random: numpy.random.Generator
    response: list[int] = field(default_factory=list)
    records: list[list[float]] = field(default_factory=list)  # for each token of the response
    pages: list[int] = field(default_factory=list)
    images: tuple[Image, ...] = ()
    is_long: bool = False  # whether it takes LongRoPE's long frequencies

    @property
    def salt(self) -> bytes:
        """All that the row's cached keys depend on besides its tokens."""
        frequencies = "long" if self.is_long else ""
        return (frequencies + "".join(image.digest for image in self.images)).encode()

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.response

    @property
    def position(self) -> int:
        """The position of the last token, and so the number of tokens in the cache."""
        return len(self.prompt) + len(self.response) - 1

    @property
    def remaining(self) -> int:
        return self.limit - len(self.response)


@dataclass
class Arrivals:
    """What the cache lacks of the rows that have just been admitted. The copies must come after the prefills."""

    prefills: list[tuple[Draft, int]] = field(default_factory=list)  # a row, and the first position to compute
    copies: list[tuple[int, int]] = field(default_factory=list)  # from a page to a page
    twins: list[tuple[Draft, Draft]] = field(default_factory=list)  # from a row to one with its recurrent states


class Scheduler:
    """Continuous batching: waiting rows join, in order, whenever there are pages for the tokens that they have.

    If the running rows then outgrow the cache, the latest are set aside. They keep their tokens, and wait in front.
    """

    def __init__(self, pages: Pages, most_rows: int, keeps_states: bool = False) -> None:
        """`keeps_states` is for a recurrent model, whose state is known only at the end of a prefill."""
        self.pages, self.most_rows, self.keeps_states = pages, most_rows, keeps_states
        self.waiting: deque[Draft] = deque()
        self.running: list[Draft] = []
        self.set_aside = 0  # how often a row has been

    def schedule(self, steps: int) -> Arrivals:
        """Settles `running`, and gives each of its rows the pages for so many steps."""
        self._grow(steps)
        arrivals = Arrivals()
        # A page is left for each row that will need one, or a new row would at once be set aside again.
        reserved = sum(map(self._will_grow, self.running))
        was_idle = not self.running
        while self.waiting and self._may_join(self.waiting[0], was_idle):
            if not self._admit(self.waiting[0], steps, reserved, arrivals):
                break
            self.running.append(self.waiting.popleft())
            reserved += self._will_grow(self.running[-1])
        self.pages.release([source for source, _ in arrivals.copies])
        return arrivals

    def release(self, row: Draft) -> None:
        """Takes a row out of `running`. Its tokens stay cached for as long as their pages are not needed."""
        self.running.remove(row)
        self.pages.remember(row.tokens[:-1], row.pages, row.salt)
        self.pages.release(row.pages)
        row.pages = []

    def _grow(self, steps: int) -> None:
        for row in list(self.running):
            while row.pages and (lacking := self._pages_after(row, steps) - len(row.pages)) > 0:
                if lacking <= self.pages.free:
                    row.pages += self.pages.take(lacking)
                else:
                    self.waiting.appendleft(self.running[-1])
                    self.release(self.running[-1])
                    self.set_aside += 1

    def _admit(self, row: Draft, steps: int, reserved: int, arrivals: Arrivals) -> bool:
        """Gives a row its pages, if that leaves `reserved` others free."""
        pages, known = self.pages, row.tokens[:-1]
        found, twin = self._twin(row, arrivals) if self.keeps_states else (self._cached(row), None)
        shared = found[: len(known) // pages.size]  # a page that is part full will be written to, so it is copied
        lacking = self._pages_after(row, steps) - len(shared)
        pages.share(found)
        if lacking + reserved > pages.free:
            pages.release(found)
            return False
        row.pages = shared + pages.take(lacking)
        if twin:
            arrivals.twins.append((twin, row))
        if len(found) > len(shared):
            arrivals.copies.append((found[-1], row.pages[len(shared)]))
        elif len(shared) * pages.size < len(known):
            arrivals.prefills.append((row, len(shared) * pages.size))
            pages.remember(known, row.pages, row.salt)  # already, so that the rest of its group finds them
        return True

    def _cached(self, row: Draft) -> list[int]:
        """The cached pages from which a row can go on."""
        found = self.pages.find(row.tokens[:-1], row.salt)
        if row.images and len(found) * self.pages.size < len(row.prompt) - 1:
            return []  # a tower runs on all of a row's images or none, so its prompt cannot be split
        return found

    def _twin(self, row: Draft, arrivals: Arrivals) -> tuple[list[int], Draft | None]:
        """The pages and the row of the latest prefill, if that ends in the recurrent states which `row` needs."""
        if arrivals.prefills:
            latest, _ = arrivals.prefills[-1]
            if latest.tokens[:-1] == row.tokens[:-1] and latest.salt == row.salt:
                return latest.pages[: self.pages.needed_for(row.position)], latest
        return [], None

    def _may_join(self, row: Draft, was_idle: bool) -> bool:
        return len(self.running) < self.most_rows

    def _pages_after(self, row: Draft, steps: int) -> int:
        return self.pages.needed_for(row.position + min(steps, row.remaining))

    def _will_grow(self, row: Draft) -> bool:
        return len(row.pages) < self._pages_after(row, row.remaining)


class BatchScheduler(Scheduler):
    """For a model with a cache of its own, to which no row can be added: a batch starts when the last has ended."""

    def __init__(
        self, pages: Pages, most_rows: int, keeps_states: bool, cache_tokens: int, prefill_tokens: int, is_causal: bool
    ) -> None:
        super().__init__(pages, most_rows, keeps_states)
        self.cache_tokens, self.prefill_tokens, self.is_causal = cache_tokens, prefill_tokens, is_causal

    def _may_join(self, row: Draft, was_idle: bool) -> bool:
        if not self.running:
            return True
        if not (was_idle and super()._may_join(row, was_idle)):
            return False
        # There is one prefill, in which a causal model's prompts must be equally long. Such a cache shares nothing.
        rows = [*self.running, row]
        lengths = {len(each.prompt) for each in rows}
        distinct = 1 + sum(before.prompt != each.prompt for before, each in itertools.pairwise(rows))
        is_prefill_small = distinct == 1 or distinct * max(lengths) <= self.prefill_tokens
        fits = len(rows) * (max(lengths) + row.limit) <= self.cache_tokens
        return fits and is_prefill_small and (len(lengths) == 1 or not self.is_causal)

    def _pages_after(self, row: Draft, steps: int) -> int:
        return super()._pages_after(row, row.remaining)  # all at once, since it cannot be set aside
