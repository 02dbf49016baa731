"""Draws the data of examples/dots.yaml: `python examples/dots.py FOLDER`.

Every row asks the same question, so only its picture tells the answer.
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "How many dots are there?"


def picture_of(count, draws):
    picture = Image.new("RGB", (128, 128), "white")
    for cell in draws.sample(range(9), count):
        x, y = (40 * at + 24 + draws.randint(-4, 4) for at in divmod(cell, 3))
        colour = tuple(draws.randint(0, 200) for _ in range(3))
        ImageDraw.Draw(picture).ellipse((x - 13, y - 13, x + 13, y + 13), fill=colour)
    return picture


def main(folder):
    draws = random.Random(0)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for split, rows in (("train", 250), ("test", 40)):
        with open(folder / f"{split}.jsonl", "w") as file:
            for number in range(rows):
                count, name = 1 + number % 5, f"pictures/{split}-{number}.png"
                picture_of(count, draws).save(folder / name)
                print(json.dumps({"image": name, "prompt": QUESTION, "completion": str(count)}), file=file)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
