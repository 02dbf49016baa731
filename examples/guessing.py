"""A small game as an environment. Any prompts will do, since the game draws its own secret:

alignlib algorithm=ppo model=smollm2-135m-instruct data.path=examples/guessing.jsonl \\
    environment=custom environment.target=examples/guessing.py:Guess environment.max_turns=4
"""

import random
import re

import alignlib


class Guess(alignlib.Environment):
    """The model looks for a number, and is told whether it is higher or lower. Each wrong guess costs a little."""

    def __init__(self, highest: int = 9) -> None:
        self.highest = highest

    def reset(self, seed: int) -> str:
        self.secret = random.Random(seed).randint(1, self.highest)
        return f"I am thinking of a number from 1 to {self.highest}. Answer with your guess alone."

    def step(self, response: str) -> alignlib.Observation:
        numbers = re.findall(r"\d{1,9}", response)
        if len(numbers) != 1:  # or listing them all would win
            return alignlib.Observation("Answer with one number.", reward=-0.2)
        guess = int(numbers[0])
        if guess == self.secret:
            return alignlib.Observation(reward=1.0, done=True)
        return alignlib.Observation("Higher." if guess < self.secret else "Lower.", reward=-0.1)
