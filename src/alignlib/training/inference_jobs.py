"""The jobs that run a finished model: `alignlib eval` and `alignlib generate`."""

import itertools
import json
from typing import Any

from alignlib.core import storage
from alignlib.core.batch import Batch, Row
from alignlib.core.errors import UserError
from alignlib.data.messages import template_kwargs_of
from alignlib.data.settings import DEMO
from alignlib.data.template import Template
from alignlib.reporting.terminal import Terminal
from alignlib.store.folder import RunFolder
from alignlib.training.context import TrainerRun
from alignlib.training.held_out import evaluation_of, measure
from alignlib.training.models import Models
from alignlib.training.plan import RunPlan

FORMAT_VERSION = 1  # of results.json
AT_ONCE = 1024  # prompts


def evaluate(models: Models, folder: RunFolder, terminal: Terminal) -> None:
    """Measures the metrics of `eval.metrics`, and writes results.json."""
    plan = models.plan
    if plan.config.data.eval_fraction and not _holds_out_as_trained(plan):
        raise UserError(
            "These are not the rows that the run held out, so some were trained on. Keep its data settings and its "
            "seed, or name other rows with data.eval_path."
        )
    read = {section for metric in plan.metrics for section in metric.sections}
    models.load(leave_out={"teacher", "reference"} - read)
    run = TrainerRun(models)
    measured = measure(run, plan.metrics)
    shown = "\n\n".join(filter(None, [table(measured.results), "\n".join(measured.how_sampled())]))
    if plan.ranks.is_main:
        facts = {
            "format_version": FORMAT_VERSION,
            "model": plan.job.label or plan.roles.policy.source.path,
            "examples": len(plan.data.held_out),
            "metrics": measured.results,
            "sampling": measured.sampling,
            "by_prompt": measured.by_prompt,
            "warnings": terminal.warnings,
        }
        storage.replace_text(folder.path / "results.json", json.dumps(facts, indent=2) + "\n")
        storage.replace_text(folder.path / "results.txt", shown + "\n")
        folder.append("eval_samples.jsonl", ({"step": 0, **sample} for sample in run.metrics.samples))
    terminal.say(f"\n{shown}\n\nThe results are in {folder.path / 'results.json'}")


def _holds_out_as_trained(plan: RunPlan) -> bool:
    """Whether the held-out rows are those of the model's run, even if this version has corrected their tokens."""
    if plan.job.trained_on in (None, plan.data.train.fingerprint):
        return True
    released = plan.released_split
    if not released or released.train.fingerprint != plan.job.trained_on:
        return False
    return {example.key for example in plan.data.held_out} <= {example.key for example, _ in released.held_out}


def table(results: dict[str, Any]) -> str:
    """The results as text: each mean with its standard deviation over seeds, or its standard error."""
    spreads = {name[:-4]: f" ± {value:.3f}" for name, value in results.items() if name.endswith(("_std", "_sem"))}
    names = [
        name for name, value in results.items() if not (name.endswith(("_std", "_sem")) or isinstance(value, list))
    ]
    width = max(map(len, names), default=0)
    return "\n".join(f"{name:<{width}} {results[name]:>z10.3f}{spreads.get(name, '')}" for name in names)


def generate(models: Models, folder: RunFolder) -> None:
    """Writes each row of the data to responses.jsonl, with the model's response to it."""
    plan = models.plan
    config, template = plan.config, plan.template
    if not plan.roles.policy.generates:
        raise UserError(f"{plan.roles.policy.source.path} is a reward model, and writes no text.")
    if plan.data.held_out and config.data.path != DEMO:
        raise UserError("generate answers every row of data.path. Remove the keys that hold rows out.")
    longest, limit = plan.data.train.lengths().max(), config.eval.sampling.max_length
    if longest >= limit and not template.encoder_decoder:
        raise UserError(
            f"A prompt has {longest} tokens, which leaves no room in sampling.max_length={limit}. Raise it."
        )
    models.load()
    run = TrainerRun(models)
    settings = evaluation_of(run).decoding
    rows = (example.rows[0] for example in plan.data.train.examples())
    for number in itertools.count():
        if not (prompts := list(itertools.islice(rows, AT_ONCE))):
            return
        answered = run.policy.sample(Batch(prompts, (config.seed, "generate", number)), settings).rows
        if plan.ranks.is_main:
            folder.append("responses.jsonl", (_line(template, row) for row in answered))


def _line(template: Template, row: Row) -> dict[str, Any]:
    """A line of responses.jsonl, which is also a row of data for `algorithm=sft`."""
    if not (episode := row.episode):
        response = template.reply_content(row.record, template.response_text(row))
        line: dict[str, Any] = {"prompt": template.shown_prompt(row.record), "response": response}
        if row.images:
            line["images"] = [image.path for image in row.images]
    else:  # with no `response`, which SFT would take for one more reply
        line = {"messages": episode.messages, "tools": episode.tools, "first_reply": episode.first_reply}
        line |= {"ending": episode.ending, "environment_reward": episode.reward}
        if kwargs := template_kwargs_of(row.record.columns):
            line["chat_template_kwargs"] = kwargs
    return line | {"stopped": row.stopped, "row": row.record.columns}
