"""Tools and environments that tests name as targets."""

import asyncio
import os
import sqlite3
import sys
import threading
import time
from pathlib import Path

import alignlib
from alignlib import Observation


class Vowels(alignlib.Environment):
    """Its episodes differ in their turns, rewards and rewritten replies, and a few break."""

    def reset(self, stars):
        self.stars = stars
        if stars == 5:
            raise OSError("no board")
        return " go" if stars % 2 else None

    def step(self, response):
        if response.startswith("q"):
            raise OSError("the board fell")
        reward = sum(map(response.count, "aeiou")) / 4 + len(response) / 50
        return Observation("forget" if "e" in response or "t" in response else "no", reward, done="z" in response)


class Guess(alignlib.Environment):
    """It notes its life in the file that `log` names."""

    def __init__(self, log=None):
        self.log = log

    def reset(self, secret):
        self.secret, self.table = secret, sqlite3.connect(":memory:")  # which only its own thread may use
        self._note("reset")
        return "Guess it."

    def step(self, response):
        self.table.execute("select 1")
        if response == "crash":
            raise KeyError("board")
        if response == "hang":
            time.sleep(30)
        if str(self.secret) in response:
            return Observation("", reward=1.0, done=True)
        return {"text": "a text", "nan": Observation("x", float("nan"))}.get(response, Observation("No.", reward=-0.1))

    def close(self):
        self._note("close")

    def _note(self, event):
        if self.log:
            with open(self.log, "a") as file:
                file.write(f"{event}\n")


class Flaky(Vowels):
    """It is down for as long as the file that `down` names exists, from the second step of three-row batches on."""

    resets = 0

    def __init__(self, down):
        Flaky.resets += 1
        if Flaky.resets > 6 and Path(down).exists():
            raise ConnectionError("the sandbox is down")

    def reset(self):
        pass


class Seeded(alignlib.Environment):
    async def reset(self, seed):
        return f" {seed % 1000:03}".translate(str.maketrans("0123456789", "abcdefghij"))


class Counter:
    """Written for TRL's `environment_factory`."""

    def reset(self, **row):
        self.count, self.goal = 0, row.get("stars", 0)
        return "Count."

    def increment(self, step: int) -> int:
        """Raises the counter.

        Args:
            step: By how much.
        """
        before = self.count
        time.sleep(0.02 if step == 1 else 0)  # so that a later call would overtake it
        self.count = before + step
        return self.count

    def get_reward(self):
        return self.count / 10

    def _private(self):
        pass


class Undocumented:
    def reset(self):
        pass

    def step(self, response):
        pass


SEVERAL = {"Guess": Guess, "count": Counter}


def goals(environments, completions, messages, prompts):
    """A reward that is written for TRL."""
    assert all(whole == prompt + turns for whole, prompt, turns in zip(messages, prompts, completions, strict=True))
    return [float(environment.goal) for environment in environments]


def add(x: int, s: str = "") -> int:
    """Adds one.

    Args:
        x: A number.
        s: A text.
    """
    return x + 1


def echo(s: str, times: int = 1) -> str:
    """Repeats a text.

    Args:
        s: The text.
        times: How often.
    """
    return s * times


_BOTH = threading.Barrier(2)


def meet() -> str:
    """Returns only if another call is running too."""
    _BOTH.wait(10)
    return "met"


SPINNING = []


def misbehave(how: str) -> str:
    """Fails.

    Args:
        how: In which way.
    """
    if how == "spin":
        SPINNING.append(threading.current_thread())
        while True:
            pass
    if how == "exit":
        sys.exit(3)
    if how == "secret":
        raise PermissionError(f"bad key {os.environ['SEARCH_API_KEY']}")
    if how == "finish":
        return Observation("finished", reward=0.5, done=True)
    raise {"broken": alignlib.BrokenEnvironment("no sandbox"), "stop": StopIteration()}.get(how, ValueError("bad"))


async def nap(seconds: float) -> dict:
    """Sleeps.

    Args:
        seconds: How long.
    """
    await asyncio.sleep(seconds)
    return {"slept": seconds}


def bare(x):
    return x


class Relay(alignlib.Environment):
    """The first row's first turn ends only when every other episode has. It never would if they waited for it."""

    finished = 0

    def reset(self, stars):
        self.is_slow, self.turns = stars == 0, 0

    async def step(self, response):
        self.turns += 1
        while self.is_slow and Relay.finished < 6:
            await asyncio.sleep(0.005)
        Relay.finished += self.turns == 3
        return Observation("no", done=self.turns == 3)
