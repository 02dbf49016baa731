"""The scheduler and its pages, against a cache that holds in each slot the tokens that led up to it."""

import random

import pytest

from alignlib.core.batch import Image
from alignlib.generation.pages import SCRATCH, Pages
from alignlib.generation.scheduler import Draft, Scheduler

SIZE = 4


def slot(row, position):
    return row.pages[position // SIZE], position % SIZE


@pytest.mark.parametrize("kind", ["plain", "recurrent", "images"])
@pytest.mark.parametrize("seed", range(40))
def test_every_row_reads_its_own_tokens_however_rows_come_share_and_go(seed, kind):
    draws = random.Random(seed)
    steps, count = draws.choice([1, 3, 16]), draws.choice([16, 20, 40, 200])
    scheduler = Scheduler(Pages(count, SIZE), most_rows=12, keeps_states=kind == "recurrent")
    images = (Image("digest", "picture.png", (8, 8)),) if kind == "images" else ()
    cache, states, texts, left = {}, {}, [[0]], 60  # a row's recurrent state is the tokens that went into it
    while left or scheduler.running or scheduler.waiting:
        for _ in range(min(left, draws.choice([0, 0, 1, 7]))):  # the same prompt, or one that goes on from a row
            prompt = draws.choice(texts)[:30] + [draws.randrange(2)] * draws.choice([0, 0, 1, 9])
            texts.append(prompt)
            scheduler.waiting.append(Draft(left, prompt, draws.randint(1, 20), None, images=images))
            left -= 1
        arrivals = scheduler.schedule(steps)
        assert scheduler.running or not scheduler.waiting
        assert len(scheduler.running) <= 12
        states = {row: states[row] for row in scheduler.running if row in states}
        for row, start in arrivals.prefills:
            assert not (images and 0 < start < len(row.prompt) - 1), "a prompt with an image is split"
            states[row] = row.tokens[start:-1]
            assert all(cache[slot(row, at)] == row.tokens[: at + 1] for at in range(start))
            cache |= {slot(row, at): row.tokens[: at + 1] for at in range(start, row.position)}
        states |= {to: states[source] for source, to in arrivals.twins}
        cache |= {(to, at): cache.get((source, at)) for source, to in arrivals.copies for at in range(SIZE)}
        held = {page for row in scheduler.running for page in row.pages}
        assert len(held) == scheduler.pages.in_use and held <= set(range(count + 1)) - {SCRATCH}
        for row in list(scheduler.running):
            assert len(row.pages) * SIZE < row.position + steps + SIZE, "it holds pages for tokens that it lacks"
            for _ in range(min(steps, row.remaining)):
                assert kind != "recurrent" or states.get(row, []) == row.tokens[:-1]
                states[row] = row.tokens
                cache[slot(row, row.position)] = row.tokens
                assert all(cache[slot(row, at)] == row.tokens[: at + 1] for at in range(row.position))
                row.response.append(draws.randrange(2))
            if not row.remaining:
                scheduler.release(row)
                texts.append(row.tokens)
    assert scheduler.pages.in_use == 0
