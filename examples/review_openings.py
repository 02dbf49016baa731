"""Writes the first five words of each review as a prompt, shuffled, with 128 held out.

python examples/review_openings.py REVIEWS.jsonl.gz FOLDER
"""

import gzip
import json
import random
import sys
from pathlib import Path

with gzip.open(sys.argv[1], "rt", encoding="utf-8") as file:
    openings = sorted({" ".join(json.loads(line)["text"].split()[:5]) for line in file})
random.Random(0).shuffle(openings)
folder = Path(sys.argv[2])
folder.mkdir(parents=True, exist_ok=True)
for name, part in {"test": openings[:128], "train": openings[128:]}.items():
    (folder / f"{name}.txt").write_text("\n".join(part) + "\n", encoding="utf-8")
