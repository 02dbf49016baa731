"""Launching `alignlib generate`, and telling which data and model it, `eval` or `chat` is given."""

import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from alignlib.config.compose.request import Request
from alignlib.core.errors import Problem
from alignlib.core.trees import escaped, flatten
from alignlib.launch.run import Run
from alignlib.launch.target import open_target
from alignlib.reporting.terminal import warnings_on_stderr
from alignlib.training.job import Job

logger = logging.getLogger(__name__)

DATA_KEYS = {"data", "data.path", "data.sources"}  # an override of one of these picks other data
MODEL_KEYS = {"model", "model.path"}  # and of one of these, another model
GENERATE_SAMPLING = {"max_new_tokens": 128, "max_length": 2**31, "no_repeat_ngram": 0}


def names_data(request: Request) -> bool:
    """Whether a command picks data of its own, in an experiment file or by an override."""
    return "data" in request.experiment().values or any(each.key_or_group in DATA_KEYS for each in request.overrides)


def names_model(request: Request) -> bool:
    """Whether a command picks a model by its keys, in an experiment file or by an override."""
    experiment = request.experiment()
    in_file = "model" in experiment.choices or "model.path" in flatten(experiment.values)
    return in_file or overrides_model(request)


def overrides_model(request: Request) -> bool:
    return any(each.key_or_group in MODEL_KEYS for each in request.overrides)


@contextmanager
def generated_responses(name: str | None, request: Request, prompt: str | None) -> Iterator[Path]:
    """Samples the model that `name` stands for, on `prompt` or else on the request's data.

    Yields a JSONL file of the responses, which is removed after the block.
    """
    with open_target(name) as target:
        tree = request.compose()
        if "output_dir" in tree:
            raise Problem("output_dir", "generate makes no run folder. Use --output FILE in place of output_dir.")
        if target.path and overrides_model(request):
            with warnings_on_stderr():
                logger.warning(f"{name} is the model that writes, so the model keys that name another have no effect.")
        if target.path:
            tree["model"]["path"] = escaped(target.path)
        settings = tree.get("eval", {})
        tree["eval"] = settings | {"sampling": GENERATE_SAMPLING | settings.get("sampling", {})}
        # After a failure this folder stays, since the message may point to a log in it.
        scratch = Path(tempfile.mkdtemp(prefix="alignlib-generate-"))
        if prompt is not None:
            (scratch / "prompt.jsonl").write_text(json.dumps({"prompt": prompt}))
            tree["data"] |= {"path": str(scratch / "prompt.jsonl"), "cache_dir": str(scratch)}
        folder = Run(tree | {"output_dir": str(scratch / "run")}).do(Job("generate"), isolated=True)
    yield folder / "responses.jsonl"
    shutil.rmtree(scratch)
