"""lm-evaluation-harness's tasks, on the policy as it is placed. Every rank runs it, and they share each pass."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import lm_eval
import torch
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import has_bos_prefix, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from alignlib.core.batch import Batch, Row
from alignlib.core.errors import Problem, first_line
from alignlib.engines.role import Role
from alignlib.evaluation.settings import EvalSettings
from alignlib.models.outputs import NetworkOutputs
from alignlib.models.settings import DecodingSettings

USUAL_CONTEXT, USUAL_NEW_TOKENS = 2048, 256  # the harness's own defaults


def task_manager(settings: EvalSettings) -> TaskManager:
    """The tasks that the harness ships are listed only if one is named, since that takes seconds."""
    return TaskManager(include_defaults=not all(task.endswith(".yaml") for task in settings.tasks))


def check_tasks(settings: EvalSettings) -> None:
    try:
        task_manager(settings).load(list(settings.tasks))
    except Exception as error:  # a task's file may fail in any way
        raise Problem(
            "eval.tasks", f"eval.tasks: the harness cannot load {', '.join(settings.tasks)}: {first_line(error)}"
        ) from error


def run_tasks(policy: Role, settings: EvalSettings) -> dict[str, float]:
    """Each task's numbers, as TASK/METRIC and its standard error as TASK/METRIC_sem."""
    options = {"num_fewshot": settings.task_shots, "limit": settings.task_limit, "log_samples": False}
    found = lm_eval.simple_evaluate(
        Placed(policy), tasks=list(settings.tasks), task_manager=task_manager(settings), bootstrap_iters=1000, **options
    )
    return policy.ranks.on_main(lambda: _numbers(found))  # the harness gives the other ranks None


def _numbers(found: dict[str, Any]) -> dict[str, float]:
    results = {}
    for task, values in found["results"].items():
        for key, value in values.items():
            metric, has_filter, way = key.partition(",")
            if has_filter and isinstance(value, int | float):
                name = "/".join([task, *([] if way == "none" else [way]), metric.removesuffix("_stderr")])
                results[f"{name}_sem" if metric.endswith("_stderr") else name] = float(value)
    return results


class Placed(TemplateLM):
    """A `Role` as the harness's model. It tokenises and cuts as the harness does for transformers' models."""

    def __init__(self, role: Role) -> None:
        super().__init__()
        source = role.spec.source
        self.role, self.tokenizer = role, source.tokenizer
        self.max_length = int(source.context) if source.context < 2**31 else USUAL_CONTEXT

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not has_bos_prefix(string, self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        batch = Batch(
            [Row(context[-max(self.max_length + 1 - len(ending), 1) :], ending) for _, context, ending in requests]
        )
        log_probs, is_greedy = self.role.per_token(batch, _with_greedy, columns=2).T
        return [
            (float(own.sum()), bool(greedy.all()))
            for own, greedy in zip(log_probs.split(batch.lengths), is_greedy.split(batch.lengths), strict=True)
        ]

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        windows = [self._windows(each.args[0]) for each in requests]
        found = iter(self._loglikelihood_tokens([(None, *window) for own in windows for window in own]))
        return [sum(next(found)[0] for _ in own) for own in windows]

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        texts = []
        for number, (asked, alike) in enumerate(itertools.groupby(requests, lambda each: each.args[1])):
            settings = self._decoding(normalize_gen_kwargs(asked, USUAL_NEW_TOKENS))
            room = max(self.max_length - settings.max_new_tokens, 1)
            prompts = [Row(self.tok_encode(each.args[0])[-room:]) for each in alike]
            for row in self.role.sample(Batch(prompts, ("lm-eval", number)), settings).rows:
                text = self.tokenizer.decode(row.response, skip_special_tokens=True)
                texts.append(postprocess_generated_text(text, settings.stop, None))
        return texts

    def _windows(self, text: str) -> list[Any]:
        """The context and the ending of each part of a text that may be longer than the model reads."""
        rolling = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
        return list(map(make_disjoint_window, rolling))

    def _decoding(self, options: Any) -> DecodingSettings:
        drawn: dict[str, Any] = {"greedy": True}
        if options.get("do_sample"):
            drawn = {key: options[key] for key in ("temperature", "top_k", "top_p") if key in options}
        stop = [text for text in options["until"] if text]
        return DecodingSettings(
            options["max_gen_toks"], stop=stop, max_length=self.max_length, no_repeat_ngram=0, **drawn
        )


def _with_greedy(outputs: NetworkOutputs) -> torch.Tensor:
    """[targets, 2]: the log-probability, and whether the target is the likeliest token."""
    (hidden, head), found = outputs.view, []
    for chunk in head.chunks(len(hidden)):
        log_probs, targets = head.logits(hidden[chunk]).log_softmax(-1), outputs.targets[chunk]
        of_targets = log_probs.gather(-1, targets[:, None])[:, 0]
        found.append(torch.stack([of_targets, log_probs.argmax(-1) == targets], dim=1))
    return torch.cat(found)
