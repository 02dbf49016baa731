"""Draws the data of examples/badges.yaml: `python examples/badges.py FOLDER`.

Every row asks the same question, and only the picture tells the answer: red badges are team A's, and blue ones team B's.
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "Does this badge belong to team A or team B? Answer with the letter."
TEAMS = {"A": (200, 40, 40), "B": (40, 70, 200)}


def badge(colour, draws):
    picture = Image.new("RGB", (128, 128), tuple(draws.randint(215, 255) for _ in range(3)))
    radius = draws.randint(20, 45)
    x, y = (draws.randint(radius, 128 - radius) for _ in range(2))
    shade = tuple(part + draws.randint(-35, 35) for part in colour)
    ImageDraw.Draw(picture).regular_polygon((x, y, radius), draws.randint(3, 8), draws.randint(0, 90), fill=shade)
    return picture


def main(folder):
    draws = random.Random(0)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for split, count in (("train", 256), ("test", 32)):
        with open(folder / f"{split}.jsonl", "w") as file:
            for number in range(count):
                team, name = "AB"[number % 2], f"pictures/{split}-{number}.png"
                badge(TEAMS[team], draws).save(folder / name)
                print(json.dumps({"image": name, "prompt": QUESTION, "completion": team}), file=file)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
