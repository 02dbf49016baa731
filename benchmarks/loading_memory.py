"""The memory that loading a model takes on each of two CPU ranks, beside what the layout then keeps.

Random models, stored in fp16, are loaded in fp32 as frozen roles. A rank's memory is what it has allocated itself: the
pages of a mapped weight file are shared among the ranks, and the system drops them when it needs the room.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil
from random_models import save_model

GIB = 2**30
CASES = {  # the model, and the layout
    "OPT, tensor parallel": ("opt", "parallel=tp2"),
    "T5, ZeRO-3": ("t5", "parallel=zero3"),
}


def save_models(folder):
    import torch
    import transformers

    save_model(folder / "opt", "350m")
    shape = {"d_model": 768, "d_kv": 64, "d_ff": 3072, "num_layers": 24, "num_heads": 12, "vocab_size": 50272}
    config = transformers.T5Config(**shape, decoder_start_token_id=0, eos_token_id=2)
    transformers.T5ForConditionalGeneration(config).to(torch.float16).save_pretrained(folder / "t5")
    transformers.AutoTokenizer.from_pretrained(folder / "opt").save_pretrained(folder / "t5")
    (folder / "rows.jsonl").write_text('{"prompt": "w5 w6", "completion": " w7"}\n' * 8)


def allocated():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def peak_during(work):
    """What `work` returns, and the most that was allocated while it ran."""
    samples, done = [allocated()], threading.Event()

    def watch():
        while not done.wait(0.005):
            samples.append(allocated())

    threading.Thread(target=watch, daemon=True).start()
    result = work()
    done.set()
    return result, max(samples)


def load_on_this_rank(folder, case):
    from dataclasses import replace

    import alignlib.engines.deepspeed.engine  # noqa: F401
    from alignlib.config.build import build_config
    from alignlib.config.compose.request import Request
    from alignlib.distributed.ranks import Ranks
    from alignlib.engines.factory import EngineFactory
    from alignlib.launch.worker import leave
    from alignlib.training.plan import RunPlan

    model, layout = CASES[case]
    words = ["algorithm=sft", layout, f"model.path={folder / model}", f"data.path={folder / 'rows.jsonl'}"]
    ranks = Ranks.join()
    plan = RunPlan(build_config(Request.parse([*words, f"data.cache_dir={folder}"]).compose()), ranks=ranks)
    plan.settle()
    spec = replace(plan.roles.policy, frozen=True)
    whole, before = 4 * sum(spec.source.weight_sizes), allocated()
    _engine, peak = peak_during(lambda: EngineFactory(plan.layout, ranks).start(spec, None))
    peak, kept = (max(ranks.gather(size - before)) for size in (peak, allocated()))
    if ranks.is_main:
        print(f"| {case} | {whole / GIB:.2f} | {kept / GIB:.2f} | {peak / GIB:.2f} |", flush=True)
    leave(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank-of", nargs=2, help=argparse.SUPPRESS)
    if arguments := parser.parse_args().rank_of:
        load_on_this_rank(Path(arguments[0]), arguments[1])
        return
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}  # freed means returned
    with tempfile.TemporaryDirectory() as scratch:
        save_models(Path(scratch))
        print("| Load | The whole model, GiB | A rank keeps | Its peak |\n|---|---|---|---|", flush=True)
        for case in CASES:
            words = ["--nproc-per-node=2", __file__, "--rank-of", scratch, case]
            subprocess.run([*launcher, *words], env=environment, check=True)


if __name__ == "__main__":
    main()
