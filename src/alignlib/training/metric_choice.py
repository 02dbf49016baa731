"""Which of the registered metrics a run measures. One that cannot be measured is refused before any weights load."""

import importlib.util
from typing import Any

from alignlib.config.config import Config
from alignlib.core.errors import UserError
from alignlib.core.registry import registered
from alignlib.data.loading import Data
from alignlib.evaluation.evaluation import Metric
from alignlib.evaluation.metrics import Episodes, ExposureBias, HarnessTasks, SampledKL
from alignlib.evaluation.passing import ON_REQUEST
from alignlib.evaluation.settings import ALL_METRICS
from alignlib.models.source import ModelSource


def choose_metrics(
    config: Config, data: Data, policy: ModelSource, generates: bool, teacher_has_own_tokens: bool
) -> list[Metric]:
    """The metrics of `eval.metrics`. `generates` is false for a reward model."""
    known, names = registered("metric"), config.eval.metrics
    if not data.held_out and any(known.get(name) is not HarnessTasks for name in names):
        raise UserError("There are no held-out rows to evaluate on. Set data.eval_path.")

    def objection(name: str) -> str | None:
        metric: Any = known[name]()
        if isinstance(metric, HarnessTasks):
            return _objection_to_harness(config, policy, generates)
        if data.views.builder.kind == "text":
            return None if name == "perplexity" else "needs prompts, and these rows are plain text. Remove it"
        if not generates and name != "preference-accuracy":
            return "needs a model that writes text, and this one is a reward model. Remove it"
        if isinstance(metric, Episodes) and not config.environment:
            return "needs an environment"
        if isinstance(metric, ExposureBias) and config.environment:
            return "compares single responses, not episodes. Remove it"
        for section in metric.sections:
            if section not in config.component_types and not getattr(config, section, None):
                return f"needs {section}"
        if "teacher" in metric.sections and teacher_has_own_tokens and not isinstance(metric, SampledKL):
            return "needs a loaded teacher with the student's tokens. Use sampled-kl"
        if getattr(metric, "needs_random_samples", False) and config.eval.sampling.searches:
            return "needs several samples of a prompt. Remove eval.sampling.greedy and .beams"
        if not data.views.offers(metric.takes):
            return f"needs {metric.takes} in the held-out rows, which have none"
        return None

    for name in names:
        if name != ALL_METRICS and (reason := objection(name)):
            raise UserError(f"eval.metrics: {name} {reason}.")
    if ALL_METRICS in names:
        names = [name for name in known if name in names or not (known[name] in ON_REQUEST or objection(name))]
    if any(known[name] is HarnessTasks for name in names):
        from alignlib.evaluation.harness import check_tasks

        check_tasks(config.eval)
    return [known[name]() for name in names]


def _objection_to_harness(config: Config, policy: ModelSource, generates: bool) -> str | None:
    if not config.eval.tasks:
        return "needs eval.tasks"
    if not importlib.util.find_spec("lm_eval"):
        return "needs the harness. Install it with `pip install 'alignlib[lm-eval]'`"
    if not (generates and policy.is_causal) or config.environment:
        return "needs a decoder-only model that writes text, and no environment. Remove it"
    return None
