"""The built-in metrics."""

from __future__ import annotations

import importlib.util
import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Any, ClassVar

from alignlib.core import text
from alignlib.core.lazy import torch
from alignlib.core.registry import register
from alignlib.data.settings import Kind
from alignlib.distributed.arrays import map_rows
from alignlib.environments.statistics import EPISODE_NAMES, describe_episodes
from alignlib.evaluation.evaluation import Evaluation, Metric
from alignlib.evaluation.situation import Situation
from alignlib.losses.language import perplexity

logger = logging.getLogger(__name__)


def over_seeds(name: str, values: Iterable[float]) -> dict[str, float]:
    """The mean of one value for each seed as `name`, and with several seeds their standard deviation as `name_std`."""
    values = list(values)
    results = {name: fmean(values)}
    if len(values) > 1:
        results[f"{name}_std"] = stdev(values)
    return results


def against_references(
    name: str, measure: Callable[[str, Sequence[str]], float], evaluation: Evaluation
) -> dict[str, float]:
    """The mean of `measure(response, references)` over the rows that have references, and then over the seeds."""
    references = evaluation.references
    if missing := references.count([]):
        logger.warning(f"{missing:,} held-out rows have no reply to compare with, and are left out of {name}.")

    def measured(texts: Sequence[str]) -> list[float]:
        pairs = [(response, answers) for response, answers in zip(texts, references, strict=True) if answers]
        return map_rows(evaluation.policy.ranks, lambda index: measure(*pairs[index]), len(pairs))

    per_seed = [measured(texts) for texts in evaluation.responses.values()]
    rows = [row for row, answers in zip(evaluation.prompts.rows, references, strict=True) if answers]
    evaluation.note(name, [value for values in per_seed for value in values], rows * len(per_seed))
    return over_seeds(name, map(fmean, per_seed)) if per_seed[0] else {}


@register("metric", "perplexity")
@dataclass
class Perplexity(Metric):
    """The policy's perplexity over all the trained tokens of the held-out replies."""

    takes: ClassVar[Kind] = "replies"
    result_names: ClassVar = ("perplexity",)

    def __call__(self, evaluation: Evaluation) -> dict[str, float]:
        batch = evaluation.batch("replies")
        losses = -evaluation.policy.log_probs(batch)
        evaluation.note("nll_per_reply", batch.row_sums(losses).tolist(), batch.rows)
        return {"perplexity": perplexity(losses.double().mean().item())}

    def objection(self, run: Situation) -> str | None:
        return None if run.has_plain_text else super().objection(run)


@register("metric", "rouge-l")
@dataclass
class RougeL(Metric):
    """Rouge-L of the sampled responses, from 0 to 100. Each is compared with its closest reference."""

    takes: ClassVar[Kind] = "replies"
    result_names: ClassVar = ("rouge_l", "rouge_l_std", "rouge_l_unreadable")

    def __call__(self, evaluation: Evaluation) -> dict[str, float]:
        unreadable = sum(bool(each) and not any(map(text.rouge_can_read, each)) for each in evaluation.references)
        if unreadable:
            logger.warning(
                f"Rouge-L reads only a to z and digits, so it cannot score {unreadable:,} of the "
                f"{len(evaluation.references):,} references. They count as about 0, however good the response."
            )
        return against_references("rouge_l", text.rouge_l, evaluation) | {"rouge_l_unreadable": unreadable}


@register("metric", "exact-match")
@dataclass
class ExactMatch(Metric):
    """The percentage of responses that equal a reference, ignoring case, ASCII punctuation and spacing."""

    takes: ClassVar[Kind] = "replies"
    samples_freely: ClassVar = True
    result_names: ClassVar = ("exact_match", "exact_match_std")

    def __call__(self, evaluation: Evaluation) -> dict[str, float]:
        return against_references("exact_match", text.exact_match, evaluation)


@register("metric", "distinct-n")
@dataclass
class Distinct(Metric):
    """Diversity: the share of distinct word n-grams among those of all responses, for n from 1 to 4."""

    result_names: ClassVar = ("distinct_1", "distinct_2", "distinct_3", "distinct_4")

    def __call__(self, evaluation: Evaluation) -> dict[str, float]:
        return {
            name: fmean(text.distinct(each, n) for each in evaluation.responses.values())
            for n, name in enumerate(Distinct.result_names, 1)
        }


@register("metric", "length")
@dataclass
class Length(Metric):
    """The mean length of the sampled responses, in tokens."""

    result_names: ClassVar = ("response_length", "response_length_std")

    def __call__(self, evaluation: Evaluation) -> dict[str, float]:
        lengths = [length for rollout in evaluation.rollouts.values() for length in rollout.lengths]
        evaluation.note("response_length", lengths, [*evaluation.prompts.rows] * len(evaluation.rollouts))
        return over_seeds("response_length", (fmean(rollout.lengths) for rollout in evaluation.rollouts.values()))


@register("metric", "reward")
@dataclass
class MeanReward(Metric):
    """The mean reward of the sampled responses, leaving out those that get no score."""

    sections: ClassVar = ("reward",)
    samples_freely: ClassVar = True
    result_names: ClassVar = ("mean_reward", "mean_reward_std")

    def __call__(self, evaluation: Evaluation) -> dict[str, float]:
        scores = [evaluation.scores(seed) for seed in evaluation.rollouts]
        rows = [*evaluation.prompts.rows] * len(scores)
        evaluation.note("mean_reward", [score for each in scores for score in each], rows)
        scored = [[score for score in each if score is not None] for each in scores]
        if sum(map(len, scored)) < sum(map(len, scores)):
            logger.warning("The reward gave some held-out rows no score. They are left out of mean_reward.")
        return over_seeds("mean_reward", map(fmean, filter(None, scored))) if any(scored) else {}


@register("metric", "episodes")
@dataclass
class Episodes(Metric):
    """The turns, calls, errors and endings of the sampled episodes. It needs an `environment`."""

    result_names: ClassVar = tuple(f"episodes/{name}" for name in EPISODE_NAMES)

    def __call__(self, evaluation: Evaluation) -> dict[str, float]:
        rows = [row for seed in evaluation.responses for row in evaluation.rollouts[seed].rows]
        return {f"episodes/{name}": value for name, value in describe_episodes(rows).items()}

    def objection(self, run: Situation) -> str | None:
        return super().objection(run) or (None if "environment" in run.sections else "needs an environment")


@register("metric", "teacher-kl")
@dataclass
class TeacherKL(Metric):
    """KL(policy || teacher) on the policy's own samples, computed over the whole vocabulary at each token."""

    sections: ClassVar = ("teacher",)
    result_names: ClassVar = ("teacher_kl", "teacher_kl_sem", "teacher_kl_per_response")

    def __call__(self, evaluation: Evaluation) -> dict[str, float]:
        (role,) = self.sections
        rollout = evaluation.sample(evaluation.settings.seeds[0], pure=True)
        sums = rollout.row_sums(evaluation.policy.kl_to(evaluation.roles[role], rollout))  # [rows]
        evaluation.note(f"{role}_kl_per_response", sums.tolist())
        mean = sums.sum() / rollout.target_count
        # The standard error is taken over responses, because the tokens of one response are not independent.
        error = (sums - mean * torch.tensor(rollout.lengths)).norm() / rollout.target_count
        return {
            f"{role}_kl": mean.item(),
            f"{role}_kl_sem": error.item(),
            f"{role}_kl_per_response": sums.mean().item(),
        }


@register("metric", "reference-kl")
@dataclass
class ReferenceKL(TeacherKL):
    """KL(policy || reference), measured as `TeacherKL` is."""

    sections: ClassVar = ("reference",)
    result_names: ClassVar = ("reference_kl", "reference_kl_sem", "reference_kl_per_response")


@register("metric", "sampled-kl")
@dataclass
class SampledKL(Metric):
    """The reverse KL to a teacher with any tokens, estimated from the policy's samples, in nats per byte of text."""

    sections: ClassVar = ("teacher",)
    result_names: ClassVar = ("sampled_kl_per_byte", "sampled_kl_per_byte_sem")

    def __call__(self, evaluation: Evaluation) -> dict[str, float]:
        assert evaluation.grade
        rollout = evaluation.grade(evaluation.sample(evaluation.settings.seeds[0], pure=True))
        kl = rollout.row_sums(rollout["old_log_probs"] - rollout["teacher_log_probs"])
        sizes = rollout.row_sums(rollout["token_bytes"] * (rollout["chunk_sizes"] > 0))
        total = sizes.sum().clamp(min=1)
        mean = kl.sum() / total
        # Each prompt's part in the ratio, so that their mean is the ratio and their spread its error.
        parts = mean + len(kl) * (kl - mean * sizes) / total
        return evaluation.mean_over_prompts("sampled_kl_per_byte", parts.tolist())

    def objection(self, run: Situation) -> str | None:
        return super().objection(replace(run, has_teacher_logits=True))  # it reads none


@register("metric", "lm-eval")
@dataclass
class HarnessTasks(Metric):
    """The tasks in `eval.tasks`, by lm-evaluation-harness. They bring their own rows."""

    has_own_rows: ClassVar = True

    def __call__(self, evaluation: Evaluation) -> dict[str, float]:
        from alignlib.evaluation.harness import run_tasks

        return run_tasks(evaluation.policy, evaluation.settings)

    def objection(self, run: Situation) -> str | None:
        if not run.settings.tasks:
            return "needs eval.tasks"
        if not importlib.util.find_spec("lm_eval"):
            return "needs the harness. Install it with `pip install 'alignlib[lm-eval]'`"
        if not (run.generates and run.is_causal) or "environment" in run.sections:
            return "needs a decoder-only model that writes text, and no environment. Remove it"
        from alignlib.evaluation.harness import check_tasks

        check_tasks(run.settings)
        return None


@register("metric", "preference-accuracy")
@dataclass
class PreferenceAccuracy(Metric):
    """The share of pairs whose chosen side gets the higher score, or the higher log-probability per token."""

    takes: ClassVar[Kind] = "pairs"
    result_names: ClassVar = ("preference_accuracy",)

    def __call__(self, evaluation: Evaluation) -> dict[str, float]:
        policy = evaluation.policy
        pairs = evaluation.batch("pairs" if policy.spec.generates else "whole pairs")
        if policy.spec.generates:
            scores = pairs.row_means(policy.log_probs(pairs))
        else:
            texts = [row.prompt + row.response for row in pairs.rows]
            scores = policy.classify(texts, [row.images for row in pairs.rows])[:, 0]
        is_right = (scores[::2] > scores[1::2]).double()  # chosen and rejected rows alternate
        evaluation.note("preference_accuracy", is_right.tolist(), pairs.rows[::2])
        return {"preference_accuracy": is_right.mean().item()}

    def objection(self, run: Situation) -> str | None:
        return super().objection(replace(run, generates=True))  # a reward model's scores do as well


@register("metric", "exposure-bias")
@dataclass
class ExposureBias(Metric):
    """MiniLLM's exposure bias: how much larger the student's error is after its own tokens than after the teacher's.

    The error is KL(teacher || student), summed over the first `eval.exposure_length` tokens of a response.
    """

    sections: ClassVar = ("teacher",)
    result_names: ClassVar = ("exposure_bias",)

    def __call__(self, evaluation: Evaluation) -> dict[str, Any]:
        own, taught = (self.accumulated_error(evaluation, role) for role in ("policy", "teacher"))
        curve = list(map(excess, own, taught))
        return {"exposure_bias": curve[-1], "exposure_bias_curve": curve}

    def objection(self, run: Situation) -> str | None:
        if "environment" in run.sections:
            return "compares single responses, not episodes. Remove it"
        return super().objection(run)

    def accumulated_error(self, evaluation: Evaluation, role: str) -> list[float]:
        """The student's mean error on samples of `role`, summed over the first 1, 2, ... tokens."""
        length, prompts = evaluation.settings.exposure_length, len(evaluation.prompts)
        sums, counts = torch.zeros(prompts, length), torch.zeros(prompts, length)
        for seed in range(evaluation.settings.exposure_samples):
            rollout = evaluation.sample(seed, role, pure=True, most=length)
            kl = evaluation.policy.kl_to(evaluation.roles["teacher"], rollout, from_other=True)
            for prompt, row in enumerate(kl.split(rollout.lengths)):
                sums[prompt, : len(row)] += row
                counts[prompt, : len(row)] += 1  # a response that has ended does not count at later places
        return list(itertools.accumulate((sums / counts.clamp(min=1)).mean(0).tolist()))


def excess(own: float, taught: float) -> float:
    """By how many per cent `own` exceeds `taught`. A student that makes no error has no bias either."""
    return 100 * (own - taught) / taught if taught > 1e-6 else 0.0
