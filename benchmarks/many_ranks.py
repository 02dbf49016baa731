"""What the other ranks' tokens cost one rank in a step, simulated in a single process on Linux.

    python benchmarks/many_ranks.py                   # GRPO on 8, 64 and 512 ranks, with 16 rows of 8k tokens each
    python benchmarks/many_ranks.py --algorithm ppo --ranks 64 --rewards rule

The process is rank 0 and runs the real step: data, sharing out, decoding, rewards, micro-batches, loss and logging. Two
things are stood in for. The models' passes give random numbers, since their cost is the same at any number of ranks.
And a collective gives back copies of what this rank sent, so the time on the wire is not measured.

The overhead is the step's processor time, or the peak resident memory, less that of a lone rank with the same rows of
its own. It is divided by the tokens of the whole batch. The status is 1 if it is over 0.1 µs or 32 bytes.
"""

import argparse
import ctypes
import gc
import json
import multiprocessing
import os
import pickle
import random
import re
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import random_models
import torch
import transformers

from alignlib.config.build import build_config
from alignlib.config.compose.request import Request
from alignlib.core.streams import stream
from alignlib.generation.generator import Response
from alignlib.generation.local import LocalGenerator
from alignlib.models.network import Network
from alignlib.models.outputs import NetworkOutputs
from alignlib.training.context import TrainerRun
from alignlib.training.models import Models
from alignlib.training.plan import RunPlan

MOST_MICROSECONDS, MOST_BYTES = 0.1, 32
ROWS = 16  # of each rank
GROUP = 8  # GRPO's responses to each prompt
ALGORITHMS = {"grpo": [f"algorithm.group_size={GROUP}", "loss.beta=0.1"], "ppo": [], "sft": []}
REWARDS = {
    "rule": ["reward=regex", "reward.pattern='^ w[12]'"],
    "model": ["reward=model", "reward_model.path={folder}/scorer"],
}
M_MMAP_THRESHOLD = -3  # the number of glibc's option


class OtherRanks:
    """Stands in for torch's collectives. `seconds` is the time of making up the others' part, which no rank pays."""

    def __init__(self, size):
        self.size, self.seconds, self._own = size, 0.0, None

    def all_gather_object(self, received, mine, *_, **__):
        """Each other rank sends what this one did. Results by row index get the indices that this rank lacks."""
        started = time.process_time()
        by_row = isinstance(mine, dict) and mine and all(isinstance(key, int) for key in mine)
        others = [index for index in range(self.size * len(mine)) if index not in mine] if by_row else []
        sent = [pickle.dumps(mine)]
        for rank in range(1, self.size):
            own = others[rank - 1 :: self.size - 1]
            sent.append(pickle.dumps(dict(zip(own, mine.values(), strict=True)) if by_row else mine))
        self.seconds += time.process_time() - started
        received[:] = map(pickle.loads, sent)

    def all_reduce(self, tensor, *_, **__):
        """Fills a piece of a flat array, as receiving it would. The first piece starts with this rank's own row."""
        values = tensor.numpy().reshape(-1)
        started = time.process_time()
        if values[0]:
            self._own = values[values != 0]
        self.seconds += time.process_time() - started
        for start in range(0, len(values), len(self._own)):
            values[start : start + len(self._own)] = self._own[: len(values) - start]


def random_responses(generator, requests, settings, teacher_mix):
    draws, limit = stream(*requests[0].key), settings.max_new_tokens
    return {
        number: Response(
            draws.integers(4, random_models.VOCABULARY, limit).tolist(),
            {name: (0.1 + draws.random(limit, "float32")).tolist() for name in ("sampler_log_probs", "entropy")},
            stopped=False,
        )
        for number in range(len(requests))
    }


def random_per_token(outputs):
    weight = outputs.network.model.get_input_embeddings().weight
    return 0.1 + torch.rand(outputs.batch.target_count) + weight[0, 0]


def random_logits(network, rows):
    return 0.1 + torch.rand(len(rows), 1)


def load(folder, reward, options):
    """A run on one rank, with its models loaded."""
    words = [
        f"algorithm={options.algorithm}",
        *ALGORITHMS[options.algorithm],
        f"model.path={folder}/policy",
        f"data.path={folder}/rows.jsonl",
        f"data.cache_dir={folder}/cache",
        "parallel=single",
    ]
    if options.algorithm == "sft":
        words.append(f"data.max_length={options.tokens}")
    else:
        words.append(f"data.max_prompt_length={options.prompt_tokens}")
        words.append(f"sampling.max_new_tokens={options.tokens - options.prompt_tokens}")
        words += [word.format(folder=folder) for word in REWARDS[reward]]
    plan = RunPlan(build_config(Request.parse(words).compose()))
    plan.settle()
    models = Models(plan)
    models.load()
    return TrainerRun(models)


@contextmanager
def among_ranks(run, size):
    """Makes a loaded run rank 0 of `size`, with no real passes. Yields the other ranks."""
    others = OtherRanks(size)
    object.__setattr__(run.ranks, "size", size)
    for role in [*run.models.roles.values(), *run.plan.reward_context.classifiers.values()]:
        role.engine.mesh = run.ranks.mesh(1)
    with (
        mock.patch.multiple(
            torch.distributed, all_gather_object=others.all_gather_object, all_reduce=others.all_reduce
        ),
        mock.patch.object(LocalGenerator, "_sampled", random_responses),
        mock.patch.multiple(NetworkOutputs, log_probs=property(random_per_token), values=property(random_per_token)),
        mock.patch.object(Network, "classify", random_logits),
    ):
        yield others


def take_step(run, step):
    run.begin("train", step)
    examples = run.ranks.size * ROWS // getattr(run.plan.trainer, "group_size", 1)
    run.plan.trainer.step(run, run.plan.data.batch(step, examples))


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def costs(run, size, steps):
    """The least processor time of a step as rank 0 of `size`, and the bytes by which the peak memory rose."""
    gc.set_threshold(100_000)  # as a worker does
    before, seconds = resident("VmRSS"), []
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    with among_ranks(run, size) as others:
        for step in range(1, steps + 1):
            started, others.seconds = time.process_time(), 0.0
            take_step(run, step)
            seconds.append(time.process_time() - started - others.seconds)
    assert run.metrics.values()["grad_norm"] > 0
    return min(seconds), resident("VmHWM") - before


def measure(run, size, steps):
    """Takes the steps in a copy of this process, so that no case inherits another's memory."""
    result = multiprocessing.SimpleQueue()
    copy = multiprocessing.get_context("fork").Process(target=lambda: result.put(costs(run, size, steps)))
    copy.start()
    copy.join()
    if copy.exitcode:
        raise SystemExit(f"The steps on {size} ranks failed, with status {copy.exitcode}.")
    return result.get()


def write_inputs(folder, options):
    random_models.SHAPES["long"] = random_models.SHAPES["tiny"] | {"max_position_embeddings": options.tokens + 8}
    random_models.save_model(folder / "policy", "long")
    random_models.save_model(folder / "scorer", "long", scores=True)
    draws = random.Random(0)
    lengths = {"prompt": options.prompt_tokens}
    if options.algorithm == "sft":
        lengths["completion"] = options.tokens - options.prompt_tokens - 1  # EOS follows
    with (folder / "rows.jsonl").open("w") as file:
        for _ in range(max(options.ranks) * ROWS // (GROUP if options.algorithm == "grpo" else 1)):
            print(json.dumps({name: random_models.text(count, draws) for name, count in lengths.items()}), file=file)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--algorithm", choices=ALGORITHMS, default="grpo")
    parser.add_argument("--rewards", nargs="+", choices=REWARDS, default=list(REWARDS))
    parser.add_argument("--tokens", type=int, default=8192, help="of a row, with its prompt")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--steps", type=int, default=5, help="the fastest counts; memory peaks from the second on")
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    # glibc would otherwise keep some tens of MiB of freed blocks, a different amount in each run.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**17)
    transformers.logging.disable_progress_bar()
    if any(max(options.ranks) % size for size in options.ranks):  # or an epoch's last step would be short
        parser.error("each of --ranks must divide the largest")
    is_within = True
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(Path(scratch), options)
        print("| Reward | Ranks | Tokens | Step | Peak rose by | Overhead per token |\n" + "|---" * 6 + "|")
        for reward in ["none"] if options.algorithm == "sft" else options.rewards:
            run = load(scratch, reward, options)
            lone_seconds, lone_bytes = measure(run, 1, options.steps)
            for size in [1, *options.ranks]:
                seconds, peak = measure(run, size, options.steps) if size > 1 else (lone_seconds, lone_bytes)
                tokens = size * ROWS * options.tokens
                microseconds, extra = 1e6 * (seconds - lone_seconds) / tokens, (peak - lone_bytes) / tokens
                is_within &= microseconds <= MOST_MICROSECONDS and extra <= MOST_BYTES
                step = f"{seconds:.2f} s | {peak / 2**20:,.0f} MiB"
                overhead = f"{microseconds:.3f} µs, {extra:.0f} bytes" if size > 1 else ""
                print(f"| {reward} | {size} | {tokens:,} | {step} | {overhead} |", flush=True)
    raise SystemExit(0 if is_within else 1)


if __name__ == "__main__":
    main()
