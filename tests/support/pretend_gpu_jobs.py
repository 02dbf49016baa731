"""Runs many experiments in one launch on pretend GPUs, and reports what the device saw in each.

As a module, this is one rank of that launch. It imports alignlib late, since the device must come first.
"""

import collections
import gc
import http.server
import json
import os
import socket
import sys
import threading
import traceback
from dataclasses import dataclass, field
from pathlib import Path

from support import pretend_gpu


@dataclass
class Outcome:
    """One job's result, over all its ranks."""

    folder: Path
    error: str  # the traceback, if the job did not finish
    faults: list[str]  # each starts with its kind, such as "download: "
    counts: collections.Counter
    waits: collections.Counter
    counts_by_rank: list[collections.Counter] = field(default_factory=list)

    @property
    def kinds_of_fault(self):
        return {fault.partition(":")[0] for fault in self.faults}

    @property
    def waits_in_passes(self):
        """The waits of the host while an engine ran micro-batches, by cause and line."""
        prefix = pretend_gpu.IN_A_PASS
        return {name.removeprefix(prefix): count for name, count in self.counts.items() if name.startswith(prefix)}

    def check(self):
        """Returns the run folder of a job that finished with no fault."""
        assert not (self.faults or self.error), "\n".join([*self.faults, self.error])
        return self.folder


def with_wide_heads(model, key_heads=1):
    """Wraps the `model` fixture so that its heads are 16 wide, the least that FlexAttention accepts."""
    from support import tiny

    wide = {"num_attention_heads": 2, "num_key_value_heads": key_heads, "head_dim": 16}

    def make(architecture="gpt2", **options):
        usual = tiny.ARCHITECTURES.get(architecture, {})
        return model(architecture, **{key: value for key, value in wide.items() if key in usual} | options)

    return make


def run_jobs(ranks, jobs, folder):
    """`jobs` maps a name to arguments, among which `crashed=FOLDER:STEP` makes the job a resume.

    Returns each job's Outcome by name. On several ranks an error ends the launch, and so fails the later jobs too.
    """
    from support import tiny

    listing = folder / "jobs.json"
    listing.write_text(json.dumps({str(folder / name): arguments for name, arguments in jobs.items()}))
    launcher = [sys.executable]
    if ranks > 1:
        launcher += [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
        ]
    result = tiny.command("-m", __name__, listing, launcher=launcher, cwd=tiny.SUPPORT.parent, timeout=1200)
    outcomes = {}
    for name in jobs:
        outcome = outcomes[name] = Outcome(folder / name, "", [], collections.Counter(), collections.Counter())
        files = [_report_file(folder / name, rank) for rank in range(ranks)]
        for report in (json.loads(file.read_text()) for file in files if file.exists()):
            outcome.error += report["error"]
            outcome.faults += report["faults"]
            outcome.counts.update(report["counts"])
            outcome.waits.update(report["waits"])
            outcome.counts_by_rank.append(collections.Counter(report["counts"]))
        if not outcome.error and not all(file.exists() for file in files):
            outcome.error = f"The launch ended before this job did:\n{result.stderr[-4000:]}"
    return outcomes


def _report_file(folder, rank):
    return Path(f"{folder}.rank-{rank}.json")


def _start_pretend_hub():
    """Points Hugging Face's clients at a local server that refuses every request, and counts it as a fault.

    Offline mode would hide an attempt that a library recovers from, or answers from its cache.
    """

    def note(what):
        from support.pretend_gpu_device import observed

        observed.add_fault("download", what)

    class Refusal(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            note(f"{self.command} {self.path}")
            self.send_error(403)

        do_HEAD = do_POST = do_GET

    server = http.server.HTTPServer(("127.0.0.1", 0), Refusal)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ.update(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HUB_OFFLINE="0", no_proxy="*")
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
    look_up = socket.getaddrinfo

    def look_up_this_machine_only(host, *args, **kwargs):
        """With offline mode off, a client that ignores HF_ENDPOINT must still not get out."""
        if host not in ("127.0.0.1", "localhost", None):
            note(f"a connection to {host}")
            raise OSError(f"The tests may not reach {host}.")
        return look_up(host, *args, **kwargs)

    socket.getaddrinfo = look_up_this_machine_only


def _count_prefetching(counts):
    """Counts the traces that ZeRO-3 drops, and for each weight that a module needs, whether it was on its way."""
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator, iter_params

    from alignlib.engines import buckets
    from alignlib.models.network import Network

    buckets.SMALLEST = 1  # so that a tiny model is moved block by block, as a large one is
    fetch, drop = PartitionedParameterCoordinator.fetch_sub_module, PartitionedParameterCoordinator._invalidate_trace

    def counting_fetch(coordinator, module, forward):
        # The network opens the pass, so the head that it borrows cannot have been prefetched.
        for weight in () if isinstance(module, Network) else iter_params(module):
            if not coordinator.is_complete_trace():
                counts["weights fetched while tracing"] += 1
            elif weight.ds_status == ZeroParamStatus.NOT_AVAILABLE:
                counts["weights fetched late"] += 1
            else:
                counts["weights prefetched"] += 1
        fetch(coordinator, module, forward)

    def counting_drop(coordinator):
        counts["traces dropped"] += 1
        drop(coordinator)

    PartitionedParameterCoordinator.fetch_sub_module = counting_fetch
    PartitionedParameterCoordinator._invalidate_trace = counting_drop


def main(listing):
    gc.set_threshold(100_000)  # as a worker does
    _start_pretend_hub()
    observed = pretend_gpu.install()

    from support import plugins, tiny, together  # noqa: F401
    from support.piece_traffic import PieceTraffic

    _count_prefetching(observed.counts)
    traffic = PieceTraffic()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    for folder, arguments in json.loads(Path(listing).read_text()).items():
        gc.freeze()  # DeepSpeed collects garbage for each engine, which need not pass over all that is imported
        error = ""
        try:
            for word in arguments:
                if word.startswith("crashed=") and rank == 0:
                    source, _, step = word.removeprefix("crashed=").rpartition(":")
                    together.crashed_copy(source, folder, int(step))
            tiny.train(*(word for word in arguments if not word.startswith("crashed=")), f"output_dir={folder}")
        except Exception:
            error = traceback.format_exc()
        observed.counts.update(traffic.take())
        report = {"error": error, "faults": observed.faults, "counts": observed.counts, "waits": observed.waits}
        _report_file(folder, rank).write_text(json.dumps(report))
        observed.clear()
        if error and ranks > 1:  # the others may be waiting in a collective, and the launcher will end them
            print(error, file=sys.stderr, flush=True)
            os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1])
