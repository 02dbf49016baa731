"""The proof that each server is the policy: it samples a short text, whose log-probs the trainer computes again."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from alignlib.core.batch import Batch, Row
from alignlib.core.streams import stream
from alignlib.engines.role import Role
from alignlib.generation.generator import SERVED, GeneratorFailure, Request, Response
from alignlib.generation.stopping import Stopping
from alignlib.generation.vllm.api import Server
from alignlib.generation.vllm.keeper import Shipment
from alignlib.generation.vllm.rows import Order, RowClient
from alignlib.models.outputs import NetworkOutputs
from alignlib.models.settings import SamplingSettings

# Not at temperature 1, where a server that leaves it out of its log-probs would pass.
SETTINGS = SamplingSettings(max_new_tokens=16, temperature=1.5)
USUAL_BLOCK = 128  # tokens in a block of the prefix cache, if a server does not say
TOKENISED = "the quick brown fox. it jumps over 12 Lazy dogs"
# The mean gap in nats that rounding explains. A quantised trainer is compared with a server that is not.
TOLERANCES = {"fp32": 0.01, "half": 0.15, "quantised": 0.5}
_WRONG_MODE = "Its log-probs leave out the temperature. Start it with --logprobs-mode processed_logprobs."


@dataclass(frozen=True)
class _Finding:
    response: Response
    gap: float  # to the trainer's log-probs
    untempered_gap: float  # to those at temperature 1


class Probe:
    """Compares a fleet with a role. Every rank must make it and call `check`, which raise a `GeneratorFailure`."""

    def __init__(self, role: Role, client: RowClient) -> None:
        self.role, self.client = role, client
        source, ranks = role.spec.source, role.ranks
        ranks.on_main(self._check_tokenizers)
        configs = ranks.on_main(lambda: client.of_each(_dtype_and_block))
        self.tolerance = client.fleet.settings.tolerance or self._usual_tolerance({dtype for dtype, _ in configs})
        # The same prompt each time, and longer than a block: a prefix that old weights computed would be reused.
        room = min(source.context, *(model.context for model in client.models)) - SETTINGS.max_new_tokens
        length = int(min(2 * max(block for _, block in configs) + 1, room))
        self.prompt = stream("probe").integers(source.new_tokens.start, size=length).tolist()
        self._earlier: list[_Finding] = []

    def check(self, shipment: Shipment) -> float:
        """Returns the largest of the servers' mean gaps, in nats."""
        findings = self._measure(shipment)
        for server, finding in enumerate(findings):
            # The mode shows even where its gap is as small as that of half precision.
            has_wrong_mode = finding.gap > TOLERANCES["fp32"] and finding.untempered_gap < finding.gap / 2
            if has_wrong_mode or not finding.gap <= self.tolerance:
                cause = _WRONG_MODE if has_wrong_mode else self._cause(server, finding, shipment)
                raise GeneratorFailure(
                    f"The vLLM server at {self.client.fleet.servers[server].url} does not sample as "
                    f"{self.role.spec.source.key} does: their log-probs differ by {finding.gap:.3g} a token. {cause}"
                )
        self._earlier = findings
        return max(finding.gap for finding in findings)

    def _measure(self, shipment: Shipment, own_salt: str = "") -> list[_Finding]:
        source = self.role.spec.source
        order = Order(shipment, Stopping(SETTINGS, [], source.tokenizer, is_causal=True), None, own_salt)
        responses = self.role.ranks.on_main(partial(self._sample, order))
        ids = max(source.config.get_text_config().vocab_size, len(source.tokenizer))
        if any(token >= ids for response in responses for token in response.tokens):
            raise GeneratorFailure(f"A vLLM server has a larger vocabulary than {source.path}. Start it on that model.")
        batch = Batch([Row(self.prompt, response.tokens) for response in responses])
        own = self.role.per_token(batch, _log_probs, columns=2).view(len(responses), -1, 2)
        served = torch.tensor([response.per_token[SERVED] for response in responses])
        gaps = (own - served[:, :, None]).abs().mean(1).tolist()
        return [_Finding(response, *pair) for response, pair in zip(responses, gaps, strict=True)]

    def _sample(self, order: Order) -> list[Response]:
        servers = range(len(self.client.fleet.servers))
        rows = [self.client.start(server, Request(self.prompt, ("probe",)), order) for server in servers]
        return [row.result() for row in rows]

    def _cause(self, server: int, finding: _Finding, shipment: Shipment) -> str:
        if self._earlier and self._earlier[server].response == finding.response:
            return "It answers as it did before the last sync, so it has not taken the new weights."
        if self._measure(shipment, own_salt="-again")[server].gap <= self.tolerance:
            return "It reuses prefixes that older weights computed."
        root, path = self.client.models[server].root, self.role.spec.source.path
        if shipment.kind in ("own", "adapter") and self.client.fleet.settings.url and not self._earlier:
            return (
                f"It was started on {root}, which is not the same model as {path}. Start it on that, or if the two "
                "have one shape, have it overwritten with generator.replace_model=true."
            )
        if self.client.fleet.settings.replace_model and not self._earlier:  # vLLM cuts larger tensors down to size
            return f"It was started on {root}, which must have the same shape as {path} to take its weights."
        return (
            f"Rounding explains {self.tolerance:g}. Either it has not loaded all the weights, or vLLM computes this "
            "model differently. If that is meant, as with --quantization, raise generator.tolerance."
        )

    def _check_tokenizers(self) -> None:
        source = self.role.spec.source
        own = source.tokenizer.encode(TOKENISED, add_special_tokens=False)
        for at, theirs in enumerate(self.client.of_each(lambda server: server.tokenize(TOKENISED))):
            if theirs != own:
                raise GeneratorFailure(
                    f"The vLLM server at {self.client.fleet.servers[at].url} was started on "
                    f"{self.client.models[at].root}, which has another tokenizer than {source.path}. Start it on that."
                )

    def _usual_tolerance(self, served_dtypes: set[str]) -> float:
        if self.role.spec.source.settings.quantization != "none":
            return TOLERANCES["quantised"]
        is_exact = self.role.engine.placement.precision == "fp32" and served_dtypes == {"torch.float32"}
        return TOLERANCES["fp32" if is_exact else "half"]


def _dtype_and_block(server: Server) -> tuple[str, int]:
    """A server's dtype, and the tokens in a block of its cache."""
    config = server.config()
    dtype = config.get("model_config", {}).get("dtype")
    block = config.get("cache_config", {}).get("block_size", USUAL_BLOCK)
    return str(dtype), block


def _log_probs(outputs: NetworkOutputs) -> Tensor:
    """[targets, 2]: at the probe's temperature and at 1, over all the head's rows as a server has them."""
    hidden, head = outputs.view
    logits = replace(head, width=None).logits(hidden)
    both = torch.stack([logits / SETTINGS.temperature, logits], dim=1).log_softmax(-1)
    return both.gather(-1, outputs.targets[:, None, None].expand(-1, 2, 1))[:, :, 0]
