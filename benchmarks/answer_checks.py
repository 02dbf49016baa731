"""How well `reward=math` and `reward=number` judge real solutions.

    python benchmarks/answer_checks.py FILE.jsonl.gz ...

Each row has a worked solution under `answer`, which ends in a box or in `#### N`. The solution is scored against its
own bare result, and against the next row's result that is written differently.
"""

import gzip
import json
import sys
import time

from alignlib.rewards.checks import FinalNumber
from alignlib.rewards.maths import MathReward


def bare_result(solution):
    if "\\boxed{" not in solution:
        return solution.rpartition("####")[2].strip()
    rest, depth = solution.rpartition("\\boxed{")[2], 1
    for at, character in enumerate(rest):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if not depth:
            return rest[:at]
    raise ValueError(f"A box is never closed in: {solution}")


def main(paths):
    for path in paths:
        with gzip.open(path, "rt", encoding="utf-8") as file:
            solutions = [json.loads(line)["answer"] for line in file]
        results = list(map(bare_result, solutions))
        others = [next(each for each in results[at:] + results if each != own) for at, own in enumerate(results)]
        for reward in (MathReward(), FinalNumber()):
            started = time.monotonic()
            own, other = (
                [reward.compare(solution, [answer]) for solution, answer in zip(solutions, answers, strict=True)]
                for answers in (results, others)
            )
            print(
                f"{path} {type(reward).__name__}: of {len(solutions)} rows, {own.count(1)} score 1 against their own "
                f"result and {own.count(None)} are unscored; {other.count(1)} score 1 against another "
                f"({time.monotonic() - started:.1f} s)"
            )


if __name__ == "__main__":
    main(sys.argv[1:])
