"""The measures of text that rewards and metrics share."""

from support.worked import near

from alignlib.core import text
from alignlib.evaluation.metrics import excess


def test_the_measures_of_text_give_their_worked_values():
    assert text.rouge_l("The cats sat down.", ["a dog", "the cat sat on the mat"]) == near(60)
    assert [text.exact_match("The cat!", [each]) for each in ("the  cat", "cat")] == [100, 0]
    assert [text.distinct(["a b a b", "a b"], n) for n in (1, 2, 5)] == near([1 / 3, 0.5, 0])
    assert list(map(text.rouge_can_read, ["café 1", "你好", "?"])) == [True, False, False]
    assert excess(3, 2) == 50
