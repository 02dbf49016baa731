"""The scheduler and its pages, against a cache that holds in each slot the tokens that led up to it."""

import random

import pytest

from alignlib.generation.pages import SCRATCH, Pages
from alignlib.generation.scheduler import Draft, Scheduler

SIZE = 4


def slot(row, position):
    return row.pages[position // SIZE], position % SIZE


@pytest.mark.parametrize("seed", range(40))
def test_every_row_reads_its_own_tokens_however_rows_come_share_and_go(seed):
    draws = random.Random(seed)
    steps, count = draws.choice([1, 3, 16]), draws.choice([16, 20, 40, 200])
    scheduler, cache, texts, left = Scheduler(Pages(count, SIZE), most_rows=12), {}, [[0]], 60
    while left or scheduler.running or scheduler.waiting:
        for _ in range(min(left, draws.choice([0, 0, 1, 7]))):  # the same prompt, or one that goes on from a row
            prompt = draws.choice(texts)[:30] + [draws.randrange(2)] * draws.choice([0, 0, 1, 9])
            texts.append(prompt)
            scheduler.waiting.append(Draft(left, prompt, draws.randint(1, 20), None))
            left -= 1
        arrivals = scheduler.schedule(steps)
        assert scheduler.running or not scheduler.waiting
        assert len(scheduler.running) <= 12
        for row, start in arrivals.prefills:
            assert all(cache[slot(row, at)] == row.tokens[: at + 1] for at in range(start))
            cache |= {slot(row, at): row.tokens[: at + 1] for at in range(start, row.position)}
        cache |= {(to, at): cache.get((source, at)) for source, to in arrivals.copies for at in range(SIZE)}
        held = {page for row in scheduler.running for page in row.pages}
        assert len(held) == scheduler.pages.in_use and held <= set(range(count + 1)) - {SCRATCH}
        for row in list(scheduler.running):
            assert len(row.pages) * SIZE < row.position + steps + SIZE, "it holds pages for tokens that it lacks"
            for _ in range(min(steps, row.remaining)):
                cache[slot(row, row.position)] = row.tokens
                assert all(cache[slot(row, at)] == row.tokens[: at + 1] for at in range(row.position))
                row.response.append(draws.randrange(2))
            if not row.remaining:
                scheduler.release(row)
                texts.append(row.tokens)
    assert scheduler.pages.in_use == 0
