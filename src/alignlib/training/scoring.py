"""A run's registered metrics, and the jobs that only evaluate or generate."""

import itertools
import json
from typing import Any

from alignlib.core import storage
from alignlib.core.batch import Batch
from alignlib.core.errors import UserError
from alignlib.core.registry import registered
from alignlib.data.settings import DEMO
from alignlib.evaluation.evaluation import Evaluation, Metric
from alignlib.evaluation.settings import ALL_METRICS
from alignlib.reporting.terminal import Terminal
from alignlib.store.folder import RunFolder
from alignlib.training.context import Session

FORMAT_VERSION = 1
AT_ONCE = 1024  # prompts


def chosen_metrics(run: Session) -> list[Metric]:
    """Checked before any weights load."""
    known, names = registered("metric"), run.config.eval.metrics
    if names and not run.data.held_out:
        raise UserError("There are no held-out rows to evaluate on. Set data.eval_path.")
    names = [name for name in names if name != ALL_METRICS]
    for name in names:
        if objection := _objection(run, name, known[name]()):
            raise UserError(f"eval.metrics: {name} {objection}.")
    if ALL_METRICS in run.config.eval.metrics:
        names = [name for name, metric in known.items() if not _objection(run, name, metric())]
    return [known[name]() for name in names]


def _objection(run: Session, name: str, metric: Any) -> str | None:
    views = run.data.views
    if views.builder.kind == "text":
        return None if name == "perplexity" else "needs prompts, and these rows are plain text. Remove it"
    if not run.cast.policy.generates and name != "preference-accuracy":
        return "needs a model that writes text, and this one is a reward model. Remove it"
    if missing := [section for section in metric.sections if not getattr(run.config, section)]:
        return f"needs {missing[0]}"
    if "teacher" in metric.sections and run.inputs.teacher_template is not run.template:
        return "needs a teacher with the student's tokens. Remove it"
    return None if views.offers(metric.takes) else f"needs {metric.takes} in the held-out rows, which have none"


def _evaluation(run: Session) -> Evaluation:
    roles = {name: getattr(run, name) for name in ("policy", "teacher", "reference") if hasattr(run, name)}
    context = min(role.spec.source.context for role in roles.values())
    return Evaluation(run.config.eval, run.data.views, roles, context, run.scores)


def measure(run: Session, metrics: list[Metric]) -> dict[str, Any]:
    """Adds any responses that they read to the sheet's samples."""
    evaluation = _evaluation(run)
    results = {name: value for metric in metrics for name, value in metric(evaluation).items()}
    run.sheet.samples += evaluation.samples()
    return results


def evaluate(run: Session, folder: RunFolder, terminal: Terminal) -> None:
    metrics = chosen_metrics(run)
    if run.config.data.eval_fraction and run.job.trained_on not in (None, run.data.train.fingerprint):
        raise UserError(
            "These are not the rows that the run held out, so some were trained on. Keep its data settings and its "
            "seed, or name other rows with data.eval_path."
        )
    unread = {"teacher", "reference"} - {section for metric in metrics for section in metric.sections}
    run.specs = [spec for spec in run.specs if spec.source.key not in unread]
    run.load()
    results = measure(run, metrics)
    if run.ranks.is_main:
        model, examples = run.job.label or run.cast.policy.source.path, len(run.data.held_out)
        facts = {"format_version": FORMAT_VERSION, "model": model, "examples": examples, "metrics": results}
        storage.replace_text(
            folder.path / "results.json", json.dumps(facts | {"warnings": terminal.warnings}, indent=2) + "\n"
        )
        storage.replace_text(folder.path / "results.txt", table(results) + "\n")
        folder.append("eval_samples.jsonl", ({"step": 0, **sample} for sample in run.sheet.samples))
    terminal.say(f"\n{table(results)}\n\nThe results are in {folder.path / 'results.json'}")


def table(results: dict[str, Any]) -> str:
    """Each mean with its standard deviation over seeds, or its standard error."""
    spreads = {name[:-4]: f" ± {value:.3f}" for name, value in results.items() if name.endswith(("_std", "_sem"))}
    names = [
        name for name, value in results.items() if not (name.endswith(("_std", "_sem")) or isinstance(value, list))
    ]
    width = max(map(len, names), default=0)
    return "\n".join(f"{name:<{width}} {results[name]:>z10.3f}{spreads.get(name, '')}" for name in names)


def generate(run: Session, folder: RunFolder) -> None:
    """Writes each row again, with its response."""
    if not run.cast.policy.generates:
        raise UserError(f"{run.cast.policy.source.path} is a reward model, and writes no text.")
    if run.data.held_out and run.config.data.path != DEMO:
        raise UserError("generate answers every row of data.path. Remove the keys that hold rows out.")
    longest, limit = run.data.train.lengths().max(), run.config.eval.sampling.max_length
    if longest >= limit and not run.template.encoder_decoder:
        raise UserError(
            f"A prompt has {longest} tokens, which leaves no room in sampling.max_length={limit}. Raise it."
        )
    run.load()
    settings = _evaluation(run).decoding
    rows = (example.rows[0] for example in run.data.train.examples())
    for number in itertools.count():
        if not (prompts := list(itertools.islice(rows, AT_ONCE))):
            return
        answered = run.policy.sample(Batch(prompts, (run.config.seed, "generate", number)), settings).rows
        if run.ranks.is_main:
            lines = (
                {
                    "prompt": row.record.prompt,
                    "response": run.template.response_text(row).removeprefix(run.template.lead),
                    "stopped": row.stopped,
                    "row": row.record.columns,
                }
                for row in answered
            )
            folder.append("responses.jsonl", lines)
