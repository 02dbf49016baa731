"""Runs many experiments in one launch of several ranks, since starting DeepSpeed costs more than a tiny run."""

import gc
import importlib
import itertools
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

gc.set_threshold(100_000)

from support import tiny  # noqa: E402

MOST_FAILURES = 4


def crashed_copy(source, target, step):
    """The folder of a finished run, as if it had been killed some time after its checkpoint of `step`."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("model", "critic", "*adapter", "*-ema"))
    for checkpoint in (Path(target) / "checkpoints").iterdir():
        if int(checkpoint.name.removeprefix("step-")) > step:
            shutil.rmtree(checkpoint)
    facts = Path(target) / "run.json"
    facts.write_text(json.dumps(json.loads(facts.read_text()) | {"status": "running"}))
    return target


def run_together(ranks, jobs, folder, env=None):
    """`jobs` maps a name to arguments, among which `crashed=FOLDER:STEP` makes the job a resume, and `then`
    starts another command in the same folder.

    Returns a function from a name to its run folder, which says why if the job did not finish.
    """
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    listing, waiting, failures = folder / "jobs.json", list(jobs), {}
    while waiting and len(failures) < MOST_FAILURES:  # a failure ends a launch, so the rest get another
        listing.write_text(json.dumps({str(folder / name): jobs[name] for name in waiting}))
        words = [f"--nproc-per-node={ranks}", "-m", __name__, listing]
        result = tiny.command(*words, launcher=launcher, cwd=tiny.SUPPORT.parent, env=env, timeout=1200)
        if waiting := [name for name in waiting if not (folder / name / "model").exists()]:
            failures[waiting.pop(0)] = result.stderr.partition("The above exception")[0][-3000:]

    def finished(name):
        assert (folder / name / "model").exists(), failures.get(name, "not run, since too many others failed")
        return folder / name

    return finished


def prepare():
    """Readies a rank for tiny runs."""
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
    from deepspeed.runtime import compiler
    from deepspeed.utils import nvtx

    from support import plugins  # noqa: F401

    CPU_Accelerator.is_fp16_supported = lambda _: True  # it is, only slowly
    nvtx.enable_nvtx = False  # marks for NVIDIA's profiler
    with mock.patch.object(compiler, "compile", lambda: compiler.dummy_decorator):
        importlib.import_module("deepspeed.runtime.zero.muon.original_muon")  # unused, and seconds to compile


def main(listing):
    from alignlib.distributed.ranks import Ranks
    from alignlib.launch.worker import leave

    prepare()
    ranks = Ranks.join()
    for folder, arguments in json.loads(Path(listing).read_text()).items():
        gc.freeze()  # DeepSpeed collects garbage for each engine, which need not pass over all that is imported
        for word in arguments:
            if word.startswith("crashed=") and ranks.is_main:
                source, _, step = word.removeprefix("crashed=").rpartition(":")
                crashed_copy(source, folder, int(step))
        for is_break, words in itertools.groupby(arguments, "then".__eq__):
            if not is_break:
                tiny.train(*(word for word in words if not word.startswith("crashed=")), f"output_dir={folder}")
    ranks.gather(None)  # a rank that left first would break another's last collective
    leave(0)  # as a worker does; Python's own clean-up takes over a second


if __name__ == "__main__":
    main(sys.argv[1])
