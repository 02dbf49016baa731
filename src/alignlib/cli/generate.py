"""`alignlib generate`: responses to a file of prompts, or to one that is typed."""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from alignlib.cli.target import opened, split_target
from alignlib.config.compose.request import Request, add_config_arguments
from alignlib.core.errors import UserError
from alignlib.core.trees import escaped
from alignlib.distributed.ranks import is_launched
from alignlib.launch.run import Run
from alignlib.reporting.terminal import printable
from alignlib.training.job import Job

# Those of evaluation are MiniLLM's protocol, which nobody expects here.
USUAL = {"max_new_tokens": 128, "max_length": 2**31, "no_repeat_ngram": 0}


def generate(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="alignlib generate",
        usage="alignlib generate MODEL_OR_RUN_OR_CHECKPOINT (--prompt TEXT | data.path=FILE) [KEY=VALUE ...]",
        description="Write responses. The sampling keys include greedy, beams, repetition_penalty and no_repeat_ngram.",
    )
    add_config_arguments(parser)
    parser.add_argument("--prompt", metavar="TEXT", help="one prompt, whose response is printed")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="a new JSONL file; by default the lines are printed"
    )
    options = parser.parse_intermixed_args(arguments)
    name, words = split_target(options.arguments)
    request = Request.parse(["algorithm=none", *words], options.config_dir)
    has_data = "data" in request.experiment().values or any(
        each.key_or_group in ("data", "data.path", "data.sources") for each in request.overrides
    )
    if has_data == (options.prompt is not None):
        raise UserError("Give either --prompt TEXT or data.path=FILE.")
    if options.prompt is not None and not options.prompt.strip():
        raise UserError("--prompt is empty.")
    if is_launched():
        raise UserError("generate starts its own workers. Run it with no launcher, and set parallel.devices.")
    if options.output and (options.output.exists() or not options.output.absolute().parent.is_dir()):
        raise UserError(f"--output: {options.output} must be a new file in a folder that exists.")
    with opened(name) as target:
        tree, scratch = request.compose(), Path(tempfile.mkdtemp(prefix="alignlib-generate-"))
        if "output_dir" in tree:
            raise UserError("generate makes no run folder. Use --output FILE in place of output_dir.")
        tree["model"]["path"] = escaped(target.path) or tree["model"]["path"]
        tree["eval"] = tree.get("eval", {}) | {"sampling": USUAL | tree.get("eval", {}).get("sampling", {})}
        if options.prompt is not None:
            (scratch / "prompt.jsonl").write_text(json.dumps({"prompt": options.prompt}))
            tree["data"] |= {"path": str(scratch / "prompt.jsonl"), "cache_dir": str(scratch)}
        # After a failure the folder stays, since the message may point to its log.
        folder = Run(tree | {"output_dir": str(scratch / "run")}).do(Job("generate"), isolated=True)
    _deliver(folder / "responses.jsonl", options.output, typed=options.prompt is not None)
    shutil.rmtree(scratch)


def _deliver(responses: Path, output: Path | None, typed: bool) -> None:
    if output:
        shutil.move(responses, output)
        print(printable(f"The responses are in {output}"), file=sys.stderr)
        return
    with responses.open(encoding="utf-8") as file:
        for line in map(json.loads, file):
            print(printable(line["response"]) if typed else json.dumps(line))
