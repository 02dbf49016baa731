"""The generator that samples on vLLM servers, and keeps them on a role's weights."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from alignlib.engines.engine import Weights
from alignlib.engines.learner import Learner
from alignlib.generation.generator import Finished, GeneratorFailure, Pending, Request, Responses
from alignlib.generation.local import LocalGenerator
from alignlib.generation.settings import SYNC_NAMES, GeneratorSettings
from alignlib.generation.vllm.fleet import Fleet, gpus_here
from alignlib.generation.vllm.keeper import Shipment
from alignlib.generation.vllm.nccl import NcclSender
from alignlib.generation.vllm.probe import Probe
from alignlib.generation.vllm.process import serving_command
from alignlib.generation.vllm.rows import Order, RowClient
from alignlib.generation.vllm.weights import WeightWriter
from alignlib.models.settings import DecodingSettings, SamplingSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Serving:
    """How one model of a job is served."""

    settings: GeneratorSettings
    logs: Path  # the folder for the logs of the run's own servers
    weights: Path  # the folder through which the weights go, which is removed at the end
    longest_row: int  # that training is known to need
    log: Callable[[Mapping[str, float]], None]


class VllmGenerator:
    """Samples a role's responses on servers. Before it does, it gives them any weights that they have not seen.

    So no trainer has to know of it, and steps that sample nothing cost no sync. Every rank makes the same calls.
    """

    def __init__(self, local: LocalGenerator, learner: Learner | None, serving: Serving) -> None:
        """`local` has the role, and does what vLLM cannot. A role with a `learner` is followed as it learns."""
        self.local, self.role, self.learner, self.serving = local, local.role, learner, serving
        self.settings, self.ranks, self.version = serving.settings, local.role.ranks, 0
        self._held = ExitStack()
        self._fleet = Fleet(self.settings, self.ranks)
        self._writer = WeightWriter(self.role, self.settings, serving.weights)
        self._held.callback(self._writer.close)
        self._held.callback(self._fleet.close)
        self._shipment: Shipment | None = None  # which the servers hold, once they have started
        self._updates = 0  # of the learner, when that was made
        self._in_flight: list[Pending] = []

    def prepare(self) -> None:
        self._catch_up()
        self._rest()

    def generate(self, requests: Sequence[Request], settings: SamplingSettings, teacher_mix: float = 0.0) -> Responses:
        if teacher_mix:
            raise GeneratorFailure("vLLM cannot sample from a mixture with the teacher. Use generator=local.")
        responses = self.submit(requests, settings).result()
        self._rest()
        return responses

    def submit(self, requests: Sequence[Request], settings: SamplingSettings) -> Pending:
        if isinstance(settings, DecodingSettings) and (settings.no_repeat_ngram or settings.beams > 1):
            logger.warning(
                "vLLM has no n-gram ban, nor our beam search, so the trainer itself samples for the metrics. For vLLM "
                "to do so, set eval.sampling.no_repeat_ngram=0 and eval.sampling.beams=1."
            )
            return Finished(self.local.generate(requests, settings), self.ranks)
        order = Order(self._catch_up(), self.local.stopping(settings), self.role.drawable(settings))
        self._in_flight = [each for each in self._in_flight if each.finished is None]
        self._in_flight.append(self._client.submit(requests, order, self.local.player))
        return self._in_flight[-1]

    def load_weights(self, weights: Weights, version: int) -> None:
        def loaded() -> Iterator[tuple[str, Tensor]]:
            for named in weights:
                self.role.engine.load_weights([named])
                yield named

        if not self._shipment:
            self._start(is_as_loaded=True)
        self._sync(loaded())
        self.version = version

    def close(self) -> None:
        self._held.close()

    def _catch_up(self) -> Shipment:
        """Returns when the servers are awake, and hold the role's present weights."""
        updates = self.learner.updates if self.learner else 0
        with self.ranks.clock.phase("sampling"):
            if not self._shipment:
                self._start(is_as_loaded=not updates)
            elif self.learner and updates != self._updates:
                self._sync(self.learner.weights())
            elif self.settings.sleep:
                self._fleet.hold(self._shipment)
        self._updates = updates
        assert self._shipment
        return self._shipment

    def _rest(self) -> None:
        if self.settings.sleep:
            self._fleet.sleep()

    def _start(self, is_as_loaded: bool) -> None:
        """Starts or finds the servers, and gives them the role's weights unless they are known to have them."""
        settings, writer, source = self.settings, self._writer, self.role.spec.source
        starts_on_export = not settings.url and writer.changes_shape
        if settings.url:
            self._fleet.connect()
        else:
            model = writer.write_model(self.learner.weights()) if self.learner and starts_on_export else None
            dtype, on_gpus = str(writer.dtype).removeprefix("torch."), gpus_here(self.ranks) > 0
            command = serving_command(settings, model or source.weights_folder, dtype, writer.adapter_rank, on_gpus)
            self._fleet.create(command, self.serving.logs)
        shipment = self._shipment = writer.next("own")
        self._fleet.hold(shipment)
        self._client = RowClient(self._fleet)
        self._held.callback(self._client.close)
        self._check_context()
        self._probe = Probe(self.role, self._client)
        self._sender = NcclSender(self._fleet.servers, self.ranks.device)
        is_base = is_as_loaded and not (source.settings.adapter or source.new_tokens)
        if starts_on_export or (is_base and not settings.replace_model):
            self._probe.check(shipment)
            will_get_adapter = writer.adapter_rank and self.learner  # which must not fail after the first step
            if not (will_get_adapter or (settings.url and self._may_differ_slightly())):
                return
        self._sync(self.learner.weights() if self.learner else None)

    def _may_differ_slightly(self) -> bool:
        """Whether the user's servers were started on another path. A fine-tuned model and its base can both pass."""
        source = self.role.spec.source
        roots = {model.root.rstrip("/") for model in self._client.models} - {source.path, str(source.folder)}
        if not roots or self._writer.adapter_rank:
            return False
        if all(self.ranks.on_main(lambda: self._client.of_each(lambda server: server.label()))):
            return True
        logger.warning(
            f"vLLM was started on {min(roots)} and cannot be given weights, so only a probe vouches that it is "
            f"{source.path}. A lightly trained model would pass for its base."
        )
        return False

    def _check_context(self) -> None:
        keys = "environment.max_context" if self.local.player else "sampling.max_new_tokens or data.max_prompt_length"
        for server, model in zip(self._fleet.servers, self._client.models, strict=True):
            if model.context < self.serving.longest_row:
                raise GeneratorFailure(
                    f"The vLLM server at {server.url} takes rows of {model.context:,} tokens, and the run has some of "
                    f"{self.serving.longest_row:,}. Give it a higher --max-model-len or more GPUs, or lower {keys}."
                )

    def _sync(self, weights: Weights | None) -> None:
        """Gives the servers these trained weights, or with None the model's own files, and proves that it has."""
        for pending in self._in_flight:  # no response may be sampled by two versions
            pending.result()
        began, earlier = time.perf_counter(), self._shipment
        assert earlier
        if weights is None:
            shipment = self._writer.as_loaded()
        elif self.settings.sync == "nccl":
            shipment = self._sent(weights, earlier)
        else:
            shipment = self._writer.write(weights)
        self._fleet.hold(shipment)
        self._shipment = shipment
        self._writer.discard(earlier)
        gap = self._probe.check(shipment)
        self.serving.log(dict(zip(SYNC_NAMES, (time.perf_counter() - began, gap), strict=True)))

    def _sent(self, weights: Weights, earlier: Shipment) -> Shipment:
        shipment = self._writer.next("sent")
        self._fleet.hold(earlier)  # which wakes them
        self._fleet.leave_alone()
        self._writer.on_main(weights, lambda named: self._sender.send(self._writer.export(named).tensors(), shipment))
        return shipment
