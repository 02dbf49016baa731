"""The rule-based rewards."""

from fractions import Fraction

import pytest
from support import tiny

from alignlib.core.batch import Row
from alignlib.rewards.checks import final_number


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("48/2 = <<48/2=24>>24\n#### 1,234", "1234"),
        ("#### -3", "-3"),
        ("It costs $1,200.50.", "1200.5"),
        ("so 7 - 4 leaves 3.", "3"),
        ("pages 10-12", None),
        ("a loss of -$5", "-5"),
        ("1, 2,3", None),
        ("\\boxed{18.0} after 3 days", "18"),
        ("about .5", "0.5"),
        ("\\boxed{-\\frac{1}{3}}", "-1/3"),
        ("#### Step 3: add\nThe answer is 72.", "72"),
        ("#### 12. Add them\n48+24 = 72", "72"),
        ("1e-05", "0.00001"),
        ("no idea", None),
    ],
)
def test_the_final_number_is_read_in_each_notation(text, number):
    assert final_number(text) == (number and Fraction(number))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("reward=number", [1, 0, None]),
        ("reward=number reward.column=Other", [0, 1, None]),
        ("reward=exact-match", [0, 0, 1]),
        ("reward=rouge-l", [2 / 3, 0, 1]),
        ("reward=regex reward.pattern='^\\d+$'", [0, 1, 0]),
        ("reward=length reward.start=2 reward.end=6", [-1, 0, -0.25]),
    ],
)
def test_each_rule_gives_the_scores_worked_out_by_hand(arguments, expected, model, tmp_path):
    rows = [{"question": "a", "answer": a, "other": b} for a, b in (("#### 1000", 5), ("#### 2", 7), ("Paris", None))]
    path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    run = tiny.session(f"model.path={model('bytes')}", f"data.path={path}", "data.shuffle=false", *arguments.split())
    answered = [
        Row([], [3] * count, record=row.record)
        for count, row in zip((9, 1, 3), run.plan.data.batch(1, 3).rows, strict=True)
    ]
    assert run.scores(answered, ["so 1000", "7", "paris."]) == pytest.approx(expected)
