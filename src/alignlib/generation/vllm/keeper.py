"""Keeping one server up and on the weights that the run wants, from a thread of the main rank.

A server's label says which weights it holds. Every response carries it, so a row that was sampled while the server
held others, as after a restart, is known and sampled again.
"""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from alignlib.generation.generator import GeneratorFailure
from alignlib.generation.settings import GeneratorSettings
from alignlib.generation.vllm.api import Server, ServerError
from alignlib.generation.vllm.process import ServerProcess

logger = logging.getLogger(__name__)

OURS = "alignlib/"  # starts every label that a run sets
UNTOUCHED = "default"  # vLLM's own label
Kind = Literal["own", "weights", "adapter", "sent"]
CHECK_SECONDS, RETRY_SECONDS = 2.0, 0.5
MOST_FAILED_LOADS = 3


@dataclass(frozen=True)
class Shipment:
    """One version of a model's weights, as servers get it.

    Its `kind` is `own` for those that a server started with, `weights` or `adapter` for those in `folder`, and `sent`
    for those that come by NCCL.
    """

    run: str  # tells this job from any other
    number: int
    kind: Kind
    folder: Path = Path()

    @property
    def label(self) -> str:
        return f"{OURS}{self.run}/{self.number}/{self.kind}"

    @property
    def label_while_loading(self) -> str:
        return f"{OURS}{self.run}/loading"

    def is_labelled(self, label: str | None) -> bool:
        """Whether a server with this label holds the shipment. Its own weights need none of ours."""
        return not (label or "").startswith(OURS) if self.kind == "own" else label == self.label


class Keeper:
    """Loads each shipment into a server, and again whenever it has been lost. It restarts a server of the run's own."""

    def __init__(self, server: Server, process: ServerProcess | None, settings: GeneratorSettings) -> None:
        self.server, self.process, self.settings = server, process, settings
        self.failure: GeneratorFailure | None = None  # once it has given up
        self._wanted: Shipment | None = None
        self._held: Shipment | None = None
        self._has_been_ready = self._is_starting = self._is_closed = False
        self._down_since: float | None = None
        self._failed_loads = 0
        self._working, self._woken, self._settled = threading.Lock(), threading.Event(), threading.Event()
        self._starting = threading.Lock()  # so that no server is started once `close` has stopped it
        threading.Thread(target=self._watch, daemon=True).start()

    def want(self, shipment: Shipment | None) -> None:
        """Has the server brought to these weights, and returns at once. With None it is left alone."""
        with self._working:
            self._wanted, self._held, self._down_since = shipment, None, None
            self._settled.clear()
        self._woken.set()

    def wait(self) -> None:
        """Returns when the server holds what is wanted."""
        if not self.failure:
            self._settled.wait()
        if self.failure:
            raise self.failure

    def close(self) -> None:
        with self._starting:
            self._is_closed = True
        self._woken.set()
        if self.process:
            self.process.stop()

    def _watch(self) -> None:
        while not (self._is_closed or self.failure):
            self._woken.clear()
            with self._working:
                try:
                    self._check()
                except GeneratorFailure as failure:
                    self.failure = failure
                except Exception as error:  # or `wait` would never return
                    self.failure = GeneratorFailure(f"The vLLM server at {self.server.url} failed with {error!r}.")
                if self._held or self.failure:
                    self._settled.set()
            self._woken.wait(RETRY_SECONDS if self._down_since else CHECK_SECONDS)

    def _check(self) -> None:
        if not (wanted := self._wanted):
            return
        began = time.monotonic()
        try:
            if self.process and not self.process.is_running:
                self._start(self.process)
            self._bring_to(wanted)
        except ServerError as error:
            self._held = None
            if not self._is_closed:
                self._note_down(error, began)
        else:
            self._held, self._down_since, self._has_been_ready = wanted, None, True

    def _start(self, process: ServerProcess) -> None:
        if self._is_starting and not self._has_been_ready:
            raise GeneratorFailure(f"vLLM did not start: {process.last_error()}\nIts log is {process.log}")
        with self._starting:
            if self._is_closed:
                return
            if self._has_been_ready:
                logger.warning(f"A vLLM server has stopped, and is started again. Its log is {process.log}")
            self._is_starting = True
            process.start()

    def _note_down(self, error: ServerError, began: float) -> None:
        url, settings, process = self.server.url, self.settings, self.process
        if not error.may_pass:
            raise GeneratorFailure(f"The server at {url} answered with {error}. Check generator.url and its token.")
        if self._down_since is None and not self._is_starting:
            logger.warning(f"Waiting for the vLLM server at {url}, which failed with {error}.")
        self._down_since = self._down_since or began
        down, is_first_start = time.monotonic() - self._down_since, self._is_starting and not self._has_been_ready
        key, limit = ("timeout", settings.timeout) if is_first_start else ("max_downtime", settings.max_downtime)
        if down > limit:
            raise GeneratorFailure(
                f"The vLLM server at {url} has not worked for {limit:g} seconds, and last failed with {error}. "
                + (f"See {process.log}, or raise generator.{key}." if process else f"Fix it, or raise generator.{key}.")
            )
        if process and not self._is_starting and down > limit / 4:  # it hangs
            process.stop()

    def _bring_to(self, wanted: Shipment) -> None:
        server = self.server
        label = server.label()
        self._is_starting = False
        if self.settings.sleep:
            server.wake()
        if wanted.is_labelled(label):
            return
        self._refuse_to_change(label, wanted)
        assert label is not None
        server.set_label(wanted.label_while_loading)
        if wanted.kind == "weights":
            self._load_weights(wanted.folder)
        elif label.startswith(OURS) and not label.endswith("/adapter"):  # an earlier run has left its weights
            server.load_weights(server.model().root)
        if wanted.kind == "adapter":
            self._load_adapter(wanted.folder)
        server.forget_prefixes()
        server.set_label(UNTOUCHED if wanted.kind == "own" else wanted.label)
        self._failed_loads = 0

    def _refuse_to_change(self, label: str | None, wanted: Shipment) -> None:
        server = f"The vLLM server at {self.server.url}"
        if label is None:
            raise GeneratorFailure(f"{server} cannot be given weights. Start it with VLLM_SERVER_DEV_MODE=1.")
        if self._has_been_ready and label.startswith(OURS) and not label.startswith(f"{OURS}{wanted.run}/"):
            raise GeneratorFailure(f"{server} has been taken over by another run. Give each run its own servers.")
        if wanted.kind == "sent":
            raise GeneratorFailure(f"{server} has lost its weights, which under generator.sync=nccl takes a resume.")

    def _load_weights(self, folder: Path) -> None:
        try:
            self.server.load_weights(folder)
        except ServerError as error:
            if error.status == 500:
                # A load that has failed leaves a model in pieces, and the next response would kill the engine.
                with suppress(ServerError):
                    self.server.load_weights(self.server.model().root)
                self._count_failed_load(error, folder, "was started on a model of the same shape")
            raise

    def _load_adapter(self, folder: Path) -> None:
        try:
            self.server.load_adapter(folder)
        except ServerError as error:
            if error.status == 500 or not error.may_pass:
                needs = "has --enable-lora, a high enough --max-lora-rank and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
                self._count_failed_load(error, folder, f"{needs}. Or set generator.merge_lora=true")
            raise

    def _count_failed_load(self, error: ServerError, folder: Path, advice: str) -> None:
        self._failed_loads += 1
        if self._failed_loads >= MOST_FAILED_LOADS or not error.may_pass:
            raise GeneratorFailure(
                f"The vLLM server at {self.server.url} could not load {folder}: {error}. Check that it can read that "
                f"folder (see generator.folder), and that it {advice}."
            )
