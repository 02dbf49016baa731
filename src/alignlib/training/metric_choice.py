"""Which of the registered metrics a run measures. One that cannot be measured is refused before any weights load."""

from typing import Any

from alignlib.config.config import Config
from alignlib.core.errors import UserError
from alignlib.core.registry import registered
from alignlib.data.loading import Data
from alignlib.evaluation.evaluation import Metric
from alignlib.evaluation.metrics import Episodes, ExposureBias
from alignlib.evaluation.settings import ALL_METRICS


def choose_metrics(config: Config, data: Data, generates: bool, teacher_has_own_tokens: bool) -> list[Metric]:
    """The metrics of `eval.metrics`. `generates` is false for a reward model."""
    known, names = registered("metric"), config.eval.metrics
    if names and not data.held_out:
        raise UserError("There are no held-out rows to evaluate on. Set data.eval_path.")

    def objection(name: str) -> str | None:
        metric: Any = known[name]()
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
        if "teacher" in metric.sections and teacher_has_own_tokens:
            return "needs a teacher with the student's tokens. Remove it"
        if not data.views.offers(metric.takes):
            return f"needs {metric.takes} in the held-out rows, which have none"
        return None

    for name in names:
        if name != ALL_METRICS and (reason := objection(name)):
            raise UserError(f"eval.metrics: {name} {reason}.")
    if ALL_METRICS in names:
        names = [name for name in known if not objection(name)]
    return [known[name]() for name in names]
