"""A plugin for runs on a real GPU. It counts the kernels that a run reaches, and makes silent slow paths errors.

Each rank writes its counts beside the run folder, as FOLDER.rank-N.json.
"""

import collections
import contextlib
import json
import os
from pathlib import Path

import torch

import alignlib
from alignlib.engines.torch_engine import TorchEngine
from alignlib.models.kernels import flex, fp32_products

reached = collections.Counter()


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def wraps(owner, name):
    """Replaces a function with the decorated one, which gets the original as its first argument."""

    def replace(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **options: wrapper(original, *arguments, **options))

    return replace


@wraps(flex.Flex, "attend")
def attend(original, pattern, layer, *arguments):
    result = original(pattern, layer, *arguments)
    reached["FlexAttention"] += layer is not None and bool(pattern.masks)  # the self-check has no layer
    return result


@wraps(torch.cuda.CUDAGraph, "replay")
def replay(original, graph):
    reached["graph replays"] += 1
    return original(graph)


@wraps(fp32_products, "_direct")
def direct(original, *arguments):
    reached["products into fp32"] += 1
    return original(*arguments)


@wraps(TorchEngine, "forward_backward")
def forward_backward(original, engine, micro_batches, loss, scale=1.0):
    """Adds half of the gradient twice. The first time may compile, and the second must not make the host wait."""
    micro_batches = list(micro_batches)
    original(engine, micro_batches, loss, scale / 2)
    with no_waiting():
        reached["passes with no wait"] += len(micro_batches)
        return original(engine, micro_batches, loss, scale / 2)


@wraps(alignlib.Run, "train")
def train(original, run, **options):
    """Each run compiles and checks its kernels afresh, as it would in a process of its own."""
    torch._dynamo.reset()
    flex._works.cache_clear()
    fp32_products.writes_fp32.cache_clear()
    reached.clear()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):  # or torch would go on uncompiled
        folder = original(run, **options)
    Path(f"{folder}.rank-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(reached))
    return folder
