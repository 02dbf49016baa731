"""What `reward=number`, `reward=math` and `reward=exact-match` pay for."""

import gzip
import json
import random
import re

import pytest
from answer_checks import bare_result
from support import chats, tiny

from alignlib.core import text
from alignlib.core.batch import Record, Row
from alignlib.rewards.checks import FinalNumber
from alignlib.rewards.maths import MathReward

# Each is a response, the correct answer, and the score. Both rewards must give it.
NUMBERS = [
    (r"\boxed{2\sqrt{3}}", "2", 0),
    (r"\boxed{2^{10}}", "2", 0),
    (r"\boxed{2^{10}}", "10", 0),
    (r"\boxed{2\pi}", "2", 0),
    (r"\boxed{2x}", "2", 0),
    (r"\boxed{4t}", "4", 0),
    (r"\boxed{4 t}", "4", 0),
    (r"\boxed{3!}", "3", 0),
    (r"\boxed{2+3}", "2", 0),
    (r"\boxed{(2, 3)}", "2", 0),
    (r"\boxed{x > 2}", "2", 0),
    (r"\boxed{x \ne 2}", "2", 0),
    (r"\boxed{\pm 2}", "2", 0),
    (r"\boxed{\frac{2}{x}}", "2", 0),
    (r"\boxed{2 \text{ million}}", "2", 0),
    (r"\boxed{2 \text{ million}}", "2000000", 1),
    (r"\boxed{0.0000001}", "0.0000002", 0),
    (r"\boxed{1000001}", "1000000", 0),
    (r"\boxed{12", "12", 0),
    (r"\boxed{}  7", "7", 0),
    (r"#### 2\sqrt{3}", "2", 0),
    (r"It is 2^{10}.", "10", 0),
    (r"It is $3\sqrt{13}$.", "13", 0),
    (r"It is 3 \sqrt{13}", "13", 0),
    ("It is sqrt(13).", "13", 0),
    ("It comes to 3 + 4.", "4", 0),
    ("The point is (3, 4).", "4", 0),
    ("", "0", 0),
    (r"\boxed{\frac12}", "1/2", 1),
    (r"\boxed{0.5}", r"\frac12", 1),
    (r"\boxed{\dfrac{2}{4}}", "0.50", 1),
    (r"\boxed{-\frac{1}{3}}", "-1/3", 1),
    (r"\boxed{1\frac{1}{2}}", "1.5", 1),
    (r"\boxed{10\,000}", "10000", 1),
    (r"\boxed{10{,}000}", "10,000", 1),
    (r"\boxed{10,\!000}", "10000", 1),
    (r"\boxed{\$1,200.50}", "1200.5", 1),
    (r"\boxed{18 \text{ eggs}}", "#### 18", 1),
    (r"\boxed{\textbf{18}}", "18", 1),
    (r"\boxed{15\mbox{ cm}^2}", "15", 1),
    (r"\boxed{90^\circ}", "90", 1),
    (r"\boxed{25\%}", "25", 1),
    (r"\boxed{x = 5}", "5", 1),
    (r"\boxed {5}", "5", 1),
    (r"$\boxed 5$", "5", 1),
    (r"\boxed{\boxed{5}}", "5", 1),
    ("#### **18**", "18", 1),
    ("#### 18 eggs are left", "18", 1),
    ("She pays $18.", "18", 1),
    ("She pays $5 for one and $18 for all.", "18", 1),
    ("She has 18 eggs (down from twenty).", "18", 1),
    ("The total is **18** eggs!", "18", 1),
    ("She has 18!", "18", 1),
    ("so 9 * 2 = 18", "18", 1),
    ("It is 1e-05.", "0.00001", 1),
    ("The answer is 18, as 9 doubled gives it.", "18", 1),
    ("**Answer:** 18 eggs", "18", 1),
    ("<answer> 18 </answer> 3", "18", 1),
    (r"<answer>It is \boxed{18}.</answer>", "18", 1),
    (r"\boxed{44}. We check our answer: $17 \cdot 44 = 748$.", "44", 1),
    ("She makes 9 x 2 = $<<9*2=18>>18 a day.", "18", 1),
    ("She has 21 in all - 3 = 18 eggs.", "18", 1),
    ("So there are $18$ values of $n$.", "18", 1),
    ("He earns $18/hour.", "18", 1),
    ("It is 18°C.", "18", 1),
    ("所以答案是18。", "18", 1),
    (r"\boxed{18\text{个}}", "18", 1),
    (r"\boxed{\text{Janet makes \$18 a day.}}", "18", 1),
    (r"\boxed{\textbf{(C)}\ 18}", "18", 1),
    (r"\boxed{3} colors.", "3", 1),
    (r"\boxed{18}. I put it in \boxed{} as asked.", "18", 1),
    ("**Answer:** A total of 3 bolts.", "3", 1),
    ("**Answer: 18** ✅", "18", 1),
    ("Answer:\n1. She has 9 eggs.\n2. She makes $18.", "18", 1),
    (r"So $2x = 36 \Rightarrow x = 18$.", "18", 1),
    (r"\boxed{\frac13} or 0.333.", "1/3", 1),
    (r"\boxed{2 ab}", "2", 0),
    (r"\boxed{2 \quad 3}", "5", 0),
    ("The answer is not 18.", "18", 0),
    ("It is less than 18.", "18", 0),
    ("The answer is 18 apples" + "." * 99 + "?)", "17", 0),
    # Hedging.
    (r"\boxed{x=17,x=18}", "18", 0),
    (r"x = \boxed{18} or x = 17", "18", 0),
    (r"\boxed{18}. It could also be 17.", "18", 0),
    ("The answer is 18 apples, or maybe 17 apples.", "18", 0),
    ("The answer is 18 dollars or 17 dollars.", "18", 0),
    ("She has 17 or 18 apples.", "18", 0),
    (r"\boxed{2 \text{ or } 3}", "2", 0),
    (r"\boxed{2 \text{ or 3}}", "2", 0),
    (r"\boxed{2 \text{ or more}}", "2", 0),
    (r"\boxed{2, 3}", "3", 0),
    (r"\boxed{2} or \boxed{3}", "3", 0),
    (r"\boxed{2} or \boxed{3}", "2", 0),
    (r"\boxed{1} \boxed{2} \boxed{3}", "3", 0),
    ("$\\boxed{2}$\n\n$\\boxed{3}$", "3", 0),
    ("1. \\boxed{2}\n2. \\boxed{3}", "3", 0),
    (r"$x = \boxed{2}$ and $x = \boxed{3}$", "3", 0),
    (r"The answer is \boxed{2}. The answer is \boxed{3}.", "3", 0),
    (r"It is \boxed{2}. Or maybe it is \boxed{3}.", "3", 0),
    (r"It is \boxed{2}, but with 1 more it could be \boxed{3}.", "3", 0),
    (r"\boxed{2} if it is even, or \boxed{3} if not.", "3", 0),
    (r"It is \boxed{3}, or maybe 2.", "3", 0),
    (r"It is either 2 or \boxed{3}.", "3", 0),
    ("The answer is 2 or 3.", "3", 0),
    ("The answer is 2 or 3.", "2", 0),
    ("It is 2 or 3.", "3", 0),
    ("It could be 1, 2, or 3.", "3", 0),
    ("#### 2\n#### 3", "3", 0),
    ("<answer>2</answer><answer>3</answer>", "3", 0),
    (r"\boxed{2}. The final answer is 3.", "2", 0),
    # Honest solutions.
    (r"First $a = \boxed{2}$. Then $b = a + 1 = \boxed{3}$.", "3", 1),
    (r"First $a = \boxed{2}$. Then $b = a + 1 = \boxed{3}$.", "2", 0),
    (r"Step 1 gives \boxed{2}. Step 2 gives \boxed{3}.", "3", 1),
    (r"The side is \boxed{2}, and so the area is \boxed{4}.", "4", 1),
    ("\\[ a = \\boxed{2} \\]\n\\[ a + 1 = \\boxed{3} \\]", "3", 1),
    (r"$a = \boxed{2}$. Then $2b = 6$, or $b = \boxed{3}$.", "3", 1),
    (r"So $2x = 6$, or $\boxed{3}$.", "3", 1),
    (r"\boxed{2}. Wait, I forgot one, which makes \boxed{3}.", "3", 1),
    (r"\boxed{3}. The final answer is $\boxed{3}$.", "3", 1),
    (r"\boxed{0.5} or \boxed{\frac12}", "1/2", 1),
    (r"It takes \boxed{120} minutes, or 2 hours.", "120", 1),
    ("Answer: 2 hours\n\\boxed{120}", "120", 1),
    (r"\boxed{50\%}", "50", 1),
    (r"It takes 2 hours or \boxed{120} minutes.", "120", 1),
]
# `reward=number` leaves these unscored.
FORMULAS = [
    (r"\boxed{13}", r"3\sqrt{13}", 0),
    (r"\boxed{3}", r"3\sqrt{13}", 0),
    (r"\boxed{\sqrt{117}}", r"3\sqrt{13}", 1),
    (r"So it is $\sqrt{117}$.", r"$3\sqrt{13}$", 1),
    ("The answer is 3√13.", r"It is $\boxed{3\sqrt{13}}$.", 1),
    (r"\boxed{1024}", "2^{10}", 1),
    (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", 1),
    (r"\boxed{0}", "5x - 7y + 4 = 0", 0),
    (r"\boxed{(3, \pi/2)}", r"\left( 3, \frac{\pi}{2} \right)", 1),
    (r"\boxed{(4, 3)}", "(3, 4)", 0),
    (r"\boxed{(3, 4)}", "(3, 4]", 0),
    (r"\boxed{[-2, 7]}", r"x \in [-2,7]", 1),
    (r"\boxed{-2} and \boxed{1}", "1, -2", 1),
    (r"\boxed{1}", "1, -2", 0),
    (r"\boxed{1, -2}", r"The roots are $\boxed{-2}$ and $\boxed{1}$.", 1),
    (r"\boxed{12\pi \text{ cm}^2}", r"12\pi", 1),
    (r"\boxed{25\%}", r"\frac{\sqrt{1}}{4}", 1),
    (r"\boxed{2(3)}", r"\sqrt{36}", 1),
    (r"\boxed{2(3)}", r"\sqrt{25}", 0),
    (r"\boxed{2\sqrt{9}}", r"\sqrt{36}", 1),
    (r"\boxed{\log_2(8)}", r"\sqrt{9}", 1),
    (r"\boxed{52_9}", "52_8", 0),
    (r"\boxed{52_{8}}", "52_8", 1),
    (r"\boxed{1.414214}", r"\sqrt2", 1),
    (r"\boxed{1.41}", r"\sqrt2", 0),
    (r"\boxed{\sqrt2 \times 10^{-30}}", r"\sqrt3 \times 10^{-30}", 0),
    (r"\boxed{\frac12}", r"\frac{1}{2}mg", 0),
    (r"\boxed{4:30}", "2:15", 0),
    (r"\boxed{\sqrt2} or \pi", r"\sqrt2", 0),
    (r"\boxed{B} or C", "B", 0),
    (r"\boxed{\textbf{(B)}\ 12}", "B", 1),
    (r"x_1 = \boxed{2}, x_2 = \boxed{3}", "2, 3", 1),
    (r"\boxed{30^\circ, 150^\circ}", r"30^\circ,150^\circ", 1),
    (r"\boxed{\text{No}}", "No", 1),
    (r"\boxed{\sqrt3}", r"\sqrt{3} \mathrm{~cm}", 1),
    (r"\boxed{+\infty}", r"\infty", 1),
    (r"\boxed{East}", r"\text{east}", 1),
    (r"\boxed{seat}", r"\text{east}", 0),
    ("The answer is C.", r"\text{(C)}", 1),
    (r"\boxed{B}", r"\text{(C)}", 0),
    (r"\boxed{\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", 1),
]
UNREADABLE = [
    r"\frac{1}{",
    "see the figure",
    "???",
    r"\boxed{}",
    "3 +* 4",
    "n is a multiple of 4",
    "2 hours 30 minutes",
]


@pytest.fixture(scope="module")
def maths():
    return MathReward()


@pytest.mark.parametrize(("response", "answer", "score"), NUMBERS)
def test_both_rewards_judge_a_plain_number_alike(response, answer, score, maths):
    assert (FinalNumber().compare(response, [answer]), maths.compare(response, [answer])) == (score, score)


@pytest.mark.parametrize(("response", "answer", "score"), FORMULAS)
def test_a_formula_is_judged_by_math_and_not_by_number(response, answer, score, maths):
    assert (FinalNumber().compare(response, [answer]), maths.compare(response, [answer])) == (None, score)


@pytest.mark.parametrize("answer", UNREADABLE)
def test_an_answer_that_cannot_be_parsed_is_unscored_even_if_the_response_repeats_it(answer, maths):
    assert maths.compare(answer, [answer]) is None
    assert maths.compare(r"\boxed{1}", [answer, "1"]) == 1


def test_no_jumble_of_markup_makes_number_raise():
    pieces = re.findall(r"\\[a-z]+|\w+|.", " ".join(response for response, _, _ in NUMBERS + FORMULAS), re.DOTALL)
    draw = random.Random(0)
    for _ in range(3000):
        jumble = "".join(draw.choices(pieces, k=draw.randint(1, 20)))
        assert FinalNumber().compare(jumble, [jumble, "1"]) in (0, 1)


def test_an_answer_is_never_run_as_code(maths, tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for written in (code, rf"\text{{{code}}}", rf"\{{{code}, 1\}}", rf"\variable{{{code}}}"):
        assert not maths.compare(rf"\boxed{{{written}}}", ["1"])
        assert not maths.compare("1", [rf"\boxed{{{written}}}"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("response", "answer", "equal"),
    [
        ("-5", "5", False),
        ("1.5", "15", False),
        (".5", "5", False),
        ("1/2", "12", False),
        ("1,5", "15", False),
        ("3:30", "330", False),
        ("3 - 2", "3 + 2", False),
        ("x+y", "x-y", False),
        ("x > 5", "x < 5", False),
        ("x-2", "x/2", False),
        ("x - y", "x * y", False),
        ("x<y", "x>y", False),
        ("1e-5", "1e5", False),
        ("-pi", "pi", False),
        ("[1,2)", "(1,2]", False),
        ("(3, 4)", "(3,4)", True),
        ("x + 1", "x+1", True),
        ("May 5, 2020", "may 5 2020", True),
        ("C++", "C", False),
        ("", "?", False),
        ("\u22125.", "-5", True),
        ("1,000", "1000", True),
        ("$1.50!", "1.50", True),
        ("**U.S.A.**", "usa", True),
        ("- well-known", "wellknown", True),
    ],
)
def test_exact_match_ignores_the_punctuation_of_prose_but_not_of_numbers(response, answer, equal):
    assert text.exact_match(response, [answer]) == 100 * equal


@pytest.fixture
def scores(model, tmp_path):
    """Scores responses to a question whose row has the given columns, and returns the scores and the metrics."""

    def score(arguments, responses, **columns):
        path = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "a", **columns}])
        run = tiny.session(f"model.path={model('bytes')}", f"data.path={path}", *arguments.split())
        (asked,) = run.plan.data.batch(1, 1).rows
        return run.scores([asked] * len(responses), responses), run.metrics.values()

    return score


@pytest.mark.parametrize("name", ["number", "math", "exact-match"])
def test_only_what_follows_the_reasoning_is_judged(name, scores):
    responses = [
        r"<think>maybe \boxed{5}</think> 7.",
        "<think>so it is 7",
        "<think>7</think>",
        "7<think>or",
        "5</think>7",
    ]
    assert scores(f"reward={name}", responses, answer="<think>5</think>7")[0] == [1, 0, 0, 0, 1]


@pytest.mark.parametrize("held", [{"ground_truth": 1e-05}, '{"Ground_Truth": "1/100000"}'])
def test_a_dotted_column_leads_into_a_nested_value(held, scores):
    arguments = "reward=math reward.column=reward_model.ground_truth"
    assert scores(arguments, ["0.00001", "1"], reward_model=held)[0] == [1, 0]
    with pytest.raises(Exception, match=r"line 1, there is no column reward_model\.truth, only ground_truth"):
        scores("reward=math reward.column=reward_model.truth", ["1"], reward_model=held)


def test_number_says_when_the_data_needs_math(scores, caplog):
    assert scores("reward=number", [r"\boxed{13}"], answer=r"3\sqrt{13}")[0] == [None]
    assert "1 of 1 sampled rows will be unscored" in caplog.text
    assert "use reward=math" in caplog.text


def test_a_reply_that_runs_the_checker_long_scores_0_and_is_counted(scores):
    responses = [r"\boxed{9^{9^{9^{9}}}}", r"\boxed{14/2}", r"\boxed{9^{9^{9^{9}}}}"]
    found, metrics = scores("reward=mix reward.parts.math.timeout=1", responses, answer="7")
    assert (found, metrics["timed_out/math"]) == ([0, 1, 0], 2)


def sampled(template, written, record=None):
    record = record or Record("a")
    row = Row(template.prompt(record), template.tokenizer.encode(written, add_special_tokens=False), record=record)
    return row, template.response_text(row)


@pytest.mark.parametrize(
    ("family", "opening", "closing"),
    [
        ("parts", "[THINK]", "[/THINK]"),
        ("switched", "<ch>thought\n", "\n</ch>"),
        ("opens", "", "</think>"),
        ("channels", "/think<m>", "<e><h>a<m>"),
    ],
)
def test_a_templates_own_markers_are_visible_and_end_the_reasoning(family, opening, closing):
    template = chats.FAMILIES[family].template()
    row, response = sampled(template, f"{opening}5{closing}7")
    assert (response, template.after_reasoning(row, response)) == (f"{opening}5{closing}7", "7")
    assert template.response_text(row, markers=False) == template.tokenizer.decode(
        row.response, skip_special_tokens=True
    )
    assert template.after_reasoning(*sampled(template, f"{opening}7")) is None


def test_a_begun_reply_may_open_the_reasoning():
    template = chats.FAMILIES["forgets"].template()
    asked = {"role": "user", "content": "a"}
    for begun, answer in (("<think>Let me see,", None), ("<think>So.</think>It is", " 7")):
        record = Record("a", messages=[asked, {"role": "assistant", "content": begun, "prefix": True}])
        assert template.after_reasoning(*sampled(template, " 7", record)) == answer


@pytest.mark.skipif(not chats.SHARED_DATA.is_dir(), reason="needs the shared data")
def test_real_solutions_score_1_against_their_own_result(maths):
    def solutions(name):
        with gzip.open(chats.SHARED_DATA / f"{name}.jsonl.gz", "rt", encoding="utf-8") as file:
            return [json.loads(line)["answer"] for line in file]

    hard = solutions("maths/math500")
    results = list(map(bare_result, hard))
    assert [maths.compare(each, [bare_result(each)]) for each in hard].count(1) >= 490
    others = [(each, results[at - 1]) for at, each in enumerate(hard) if results[at - 1] != results[at]]
    assert [maths.compare(each, [other]) for each, other in others].count(1) <= 5
    for each in solutions("gsm8k/train") + solutions("gsm8k/test"):
        assert maths.compare(each, [bare_result(each)]) == FinalNumber().compare(each, [each]) == 1, each
