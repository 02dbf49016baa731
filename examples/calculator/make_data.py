"""Writes the rows of examples/calculator.yaml beside this file."""

import json
import random
from pathlib import Path

from tools import calculate
from transformers.utils import get_json_schema

draws = random.Random(0)


def problem() -> tuple[str, dict]:
    expression = f"{draws.randint(100_000, 999_999)} + {draws.randint(10_000, 99_999)}"
    return expression, {"prompt": f"What is {expression}?", "answer": calculate(expression)}


def demonstration(uses_tool: bool) -> dict:
    expression, row = problem()
    messages = [{"role": "user", "content": row["prompt"]}]
    if uses_tool:
        call = {"name": "calculate", "arguments": {"expression": expression}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]})
        messages.append({"role": "tool", "content": str(row["answer"])})
    messages.append({"role": "assistant", "content": f"It is {row['answer']}."})
    return {"messages": messages, "tools": [get_json_schema(calculate)]}


files = {
    # One in three uses the tool. So SFT teaches how to call it, and leaves GRPO to find out that it pays.
    "demonstrations": [demonstration(uses_tool=number % 3 == 0) for number in range(72)],
    "train": [problem()[1] for _ in range(64)],
    "held-out": [problem()[1] for _ in range(64)],
}
for name, rows in files.items():
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
