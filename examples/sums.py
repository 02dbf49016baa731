"""Prints 900 sums as JSONL, for the measured run in docs/grpo.md."""

import itertools
import json

for first, second in itertools.product(range(1, 31), repeat=2):
    print(json.dumps({"prompt": f"What is {first} + {second}?", "answer": first + second}))
