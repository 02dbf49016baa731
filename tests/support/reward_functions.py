"""Rewards that tests name as reward.target."""

import asyncio
import contextlib
import multiprocessing
import os
import random
import resource
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def vowels(prompts, responses):
    return [
        sum(map(response.count, "aeiou")) / (1 + len(response)) + len(p) / 50
        for p, response in zip(prompts, responses, strict=True)
    ]


def constant(responses):
    return [1.0] * len(responses)


def only_the_soup(prompts, responses):
    return [
        len(response) / 10 if prompt == "the soup" else None
        for prompt, response in zip(prompts, responses, strict=True)
    ]


def nothing(responses):
    return [None] * len(responses)


def from_column(responses, stars, **others):
    return [float(count) for count in stars]


def not_a_number(responses):
    return [float("nan")] * len(responses)


def too_few(responses):
    return [1.0]


def raises_on_the_last_rank(responses):
    if int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
        raise KeyError("stars")
    return constant(responses)


def noisy(responses):
    return [random.random() for _ in responses]


def troubled(prompts, responses):
    """`vowels`, until the run in $RUN_FOLDER has two steps. Then the last rank does what $TROUBLE says."""
    metrics = Path(os.environ["RUN_FOLDER"]) / "metrics.jsonl"
    trouble = os.environ.get("TROUBLE") if metrics.exists() and metrics.read_text().count('"loss"') >= 2 else None
    if trouble and int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
        (metrics.parent / "troubled").touch()
        if trouble.startswith("SIG"):
            os.kill(os.getpid(), signal.Signals[trouble])
        elif trouble == "raise":
            raise ValueError("trouble")
        elif trouble == "exit":
            sys.exit(0)
        elif trouble == "os-exit":
            os._exit(0)
        elif trouble == "compiled-loop":
            sum(range(10**15))
        elif trouble == "stuck-thread":
            with ThreadPoolExecutor() as pool:
                pool.submit(time.sleep, 4).result()
        elif trouble == "fork":
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
            child.start()
            time.sleep(0.2)
            child.terminate()
            child.join(5)
            raise ValueError(f"the child ended with {child.exitcode}")
        elif trouble == "fill-disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
        while trouble == "wait" and not (metrics.parent / "go").exists():
            with contextlib.suppress(Exception):  # as a careless retry loop would
                time.sleep(0.05)
    return vowels(prompts, responses)


async def awaited(responses):
    await asyncio.sleep(0)
    return [len(response) for response in responses]


async def never_answers(responses):
    await asyncio.sleep(60)


def for_trl(prompts, completions, **kwargs):
    assert kwargs["trainer_state"].max_steps == 3
    assert list(map(len, kwargs["completion_ids"])) >= list(map(len, completions))
    return [
        stars + len(prompt + text) for prompt, text, stars in zip(prompts, completions, kwargs["stars"], strict=True)
    ]


def for_trl_chats(prompts, completions, **kwargs):
    return [
        len(prompt[-1]["content"] + completion[0]["content"])
        for prompt, completion in zip(prompts, completions, strict=True)
    ]


def long_ones_alone(responses):
    return [len(response) / 10 if len(response) > 8 else None for response in responses]
