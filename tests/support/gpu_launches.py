"""Joins ranks that see the given pretend GPUs, and prints the device or the error of each.

The ranks are forks of this process, so that torch is imported once for all launches.
"""

import json
import multiprocessing
import os
import socket
import sys

import torch._dynamo  # noqa: F401

from alignlib import UserError
from alignlib.distributed.ranks import Ranks, is_launched


def join(variables):
    os.environ.update(variables)
    assert is_launched()
    from support import pretend_gpu_device

    pretend_gpu_device.install()
    try:
        ranks = Ranks.join()
    except UserError as error:
        return f"{error} Collectives: {pretend_gpu_device.observed.counts['collectives']}"
    return ranks.gather(f"{ranks.device}, LOCAL_RANK={os.environ['LOCAL_RANK']}")[ranks.rank]


def launch(variables_of_ranks):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    with multiprocessing.get_context("fork").Pool(len(variables_of_ranks), maxtasksperchild=1) as pool:
        return pool.map(join, [meeting | variables for variables in variables_of_ranks], chunksize=1)


if __name__ == "__main__":
    print(json.dumps({name: launch(ranks) for name, ranks in json.loads(sys.argv[1]).items()}))
