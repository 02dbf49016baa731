"""Running ragged micro-batches through the stages, by torch's schedules.

torch's stages exchange tensors of one shape. So the states travel flat, in a buffer that fits the largest micro-batch
of the call, and only the part that a micro-batch fills is computed on.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from alignlib.engines.engine import MicroBatch
from alignlib.models.kernels.accumulation import in_place
from alignlib.models.network import Network
from alignlib.models.outputs import NetworkOutputs
from alignlib.models.stages import HandOver, PipelineCut

# A network whose states travel, and a context in which it plays its role. A teacher's travel beside the student's.
Stream = tuple[Network, Callable[[], Any]]


def run_stages(
    network: Network,
    group: Any,
    micro_batches: Sequence[MicroBatch],
    read: Callable[[MicroBatch, NetworkOutputs], Tensor | None],
    learning: bool,
) -> None:
    """Calls `read` on the last stage, for each micro-batch in order. When `learning` it returns the loss."""
    cut, count = network.cut, len(micro_batches)
    assert cut
    work = _StageWork(network, micro_batches, read, learning)
    buffers = work.blank(requires_grad=learning)
    ticket = torch.zeros(1, device=network.device)  # the first stage's input and the last one's output mean nothing
    stage = PipelineStage(
        work,
        cut.stage,
        cut.stages,
        network.device,
        input_args=buffers if cut.stage else (ticket,),
        output_args=(ticket.clone().requires_grad_(learning),) if cut.is_last else buffers,
        group=group,
    )
    inputs = [] if cut.stage else [ticket.repeat(count)]
    if not learning:
        ScheduleGPipe(stage, count).step(*inputs, return_outputs=False)
        return
    schedule = Schedule1F1B(stage, count, loss_fn=lambda loss, _: loss.sum(), scale_grads=False)
    schedule.step(*inputs, target=ticket.repeat(count) if cut.is_last else None, return_outputs=False)


class _StageWork(nn.Module):
    """What a stage does with its next micro-batch. The schedule calls it for each in turn."""

    def __init__(
        self, network: Network, micro_batches: Sequence[MicroBatch], read: Callable[..., Any], learning: bool
    ) -> None:
        super().__init__()
        self._read, self._learning, self._waiting = read, learning, iter(micro_batches)
        self._streams: list[Stream] = [(network, nullcontext)]
        if (other := micro_batches[0].beside) and other.engine.network.cut:
            self._streams.append((other.engine.network, other.in_use))
        self._size = max(sum(map(math.prod, self._shapes(each))) for each in micro_batches)
        dtypes = {own.dtype for own, _ in self._streams}
        self._dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32

    def blank(self, requires_grad: bool) -> tuple[Tensor, Tensor]:
        """The buffers between two stages: the states, and the sums of an MoE's routers so far."""
        network = self._streams[0][0]
        shapes = (self._size, self._dtype), (network.routers.shape if network.routers else 1, torch.float32)
        states, routing = (
            torch.empty(shape, dtype=dtype, device=network.device, requires_grad=requires_grad)
            for shape, dtype in shapes
        )
        return states, routing

    def forward(self, states: Tensor, routing: Tensor | None = None) -> Any:
        micro_batch, network = next(self._waiting), self._streams[0][0]
        if routing is not None:
            shapes = self._shapes(micro_batch)
            parts = states[: sum(map(math.prod, shapes))].split(list(map(math.prod, shapes)))
            for (own, playing), part, shape in zip(self._streams, parts, shapes, strict=True):
                with playing():
                    own.received[own.is_at_start] = part.view(shape).to(own.dtype)
        try:
            with torch.set_grad_enabled(self._learning), in_place(allowed=False):
                assert isinstance(network.cut, PipelineCut)
                if network.cut.is_last:
                    return self._finish(micro_batch, states, routing)
                return self._hand_over(micro_batch, routing)
        finally:
            for own, _ in self._streams:
                own.received.clear()

    def _finish(self, micro_batch: MicroBatch, states: Tensor, routing: Tensor | None) -> Tensor:
        network = self._streams[0][0]
        assert routing is not None
        network.routed_before = routing
        try:
            loss = self._read(micro_batch, NetworkOutputs(network, micro_batch.batch, micro_batch.teacher))
        finally:
            network.routed_before = None
        result = states.new_zeros(1, dtype=torch.float32) if loss is None else loss.float()[None]
        return self._tied_to(result, states, routing)

    def _hand_over(self, micro_batch: MicroBatch, routing: Tensor | None) -> tuple[Tensor, Tensor]:
        made, network = [], self._streams[0][0]
        sums = torch.zeros(network.routers.shape if network.routers else 1, device=network.device)
        for number, (own, playing) in enumerate(self._streams):
            with playing(), torch.set_grad_enabled(self._learning and not number):
                with own.routed() if own.routers and not number else nullcontext([sums]) as found:
                    try:
                        own.at_ends(micro_batch.batch.rows)
                    except HandOver as ended:
                        made.append(ended.states.flatten().to(self._dtype))
                sums = found[0]
        made.append(made[0].new_zeros(self._size - sum(map(len, made))))
        if routing is not None:
            sums = sums + routing
        return self._tied_to(torch.cat(made)), self._tied_to(sums)

    def _tied_to(self, output: Tensor, *inputs: Tensor) -> Tensor:
        """The schedule sends a gradient for every buffer, even past frozen blocks or where there are no routers."""
        if not self._learning:
            return output
        if inputs:
            output = output + 0 * sum(each.flatten()[:1].float() for each in inputs)
        return output if output.requires_grad else output.requires_grad_()

    def _shapes(self, micro_batch: MicroBatch) -> list[tuple[int, int, int]]:
        return [(1, own.tokens_in(micro_batch.batch.rows), own.hidden_size) for own, _ in self._streams]
