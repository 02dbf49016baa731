"""A teacher's log-probability of a chunk of text, shared out among the student's tokens for it (arXiv 2606.09456)."""

from collections.abc import Sequence

NEARLY_CERTAIN = 1e-6  # a chunk whose log-probability is this near to 0 gives no proportions


def shared_out(student: Sequence[float], teacher_total: float) -> list[float]:
    """With S the sum of the student's log-probs and T the teacher's, T / S times each.

    Less the student's own, those are the tokens' advantages. They add up to T - S, minus the sampled reverse KL.
    """
    total = sum(student)
    if total > -NEARLY_CERTAIN:
        return [each + (teacher_total - total) / len(student) for each in student]
    return [each * teacher_total / total for each in student]
