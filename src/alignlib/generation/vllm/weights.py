"""Writing a role's weights for its servers to load: the LoRA adapter alone where vLLM can take it, or else all."""

import json
import shutil
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from alignlib.core.errors import Problem, RunError, UserError
from alignlib.engines.engine import Weights
from alignlib.engines.placement import DTYPES
from alignlib.engines.role import Role
from alignlib.generation.settings import GeneratorSettings
from alignlib.generation.vllm.keeper import Kind, Shipment
from alignlib.generation.vllm.process import LORA_RANKS
from alignlib.models.export import PLAIN_STARTS, Export, prepare_export
from alignlib.models.loading import ModelSpec
from alignlib.models.settings import ADAPTER_FILE

# The keys of a saved adapter's config with which it is more than a pair of matrices for each linear layer.
_MORE_THAN_MATRICES = ("modules_to_save", "use_dora", "lora_bias", "trainable_token_indices", "target_parameters")


def adapter_rank(spec: ModelSpec, settings: GeneratorSettings) -> int:
    """The rank of the model's adapter if that alone is sent to the servers. Otherwise 0."""
    source = spec.source
    if settings.merge_lora or settings.replace_model or settings.sync == "nccl" or source.new_tokens:
        return 0
    rank = 0
    if source.settings.adapter:
        saved = json.loads(Path(source.settings.adapter, "adapter_config.json").read_bytes())
        is_plain = saved.get("bias", "none") == "none" and saved.get("init_lora_weights", True) in PLAIN_STARTS
        if is_plain and not any(map(saved.get, (*_MORE_THAN_MATRICES, "layer_replication"))):
            rank = max([saved["r"], *(saved.get("rank_pattern") or {}).values()])
    elif spec.trained:
        lora = spec.trained.lora
        is_plain = not (lora.modules_to_save or lora.dora or lora.target_parameters or spec.trained.train_vision)
        rank = lora.rank if is_plain and not source.architecture.has_experts else 0
    return rank if rank <= max(LORA_RANKS) else 0


def check_servable(spec: ModelSpec, settings: GeneratorSettings) -> None:
    """Refuses a model that vLLM cannot be given."""
    source = spec.source
    if not source.is_causal:
        raise Problem(
            "generator.name", f"vLLM cannot sample from {source.path}, an encoder-decoder. Use generator=local."
        )
    if not spec.learns and (source.new_tokens or (source.settings.adapter and not adapter_rank(spec, settings))):
        raise Problem(
            "generator.name",
            f"{source.key} has an adapter or new tokens that vLLM can only be given inside whole weights, which this "
            "job does not write. Use a model that `alignlib export` has merged, or generator=local.",
        )


class WeightWriter:
    """Makes the shipments of one role, in a folder that it owns. Every rank must call each method but `close`.

    A rank only joins the gathers. The main rank takes one tensor at a time, so no host holds a whole model.
    """

    def __init__(self, role: Role, settings: GeneratorSettings, folder: Path) -> None:
        self.role, self.ranks, self.folder = role, role.ranks, folder
        self.adapter_rank = adapter_rank(role.spec, settings)
        self.dtype = DTYPES[role.engine.placement.precision]
        self._run, self._count = self.ranks.on_main(lambda: uuid.uuid4().hex[:12]), 0
        self.close()  # a job that was killed has left its own

    @property
    def changes_shape(self) -> bool:
        """Whether whole weights may have other tensors than the starting model: more tokens, or an untied head."""
        spec = self.role.spec
        is_merged = bool(spec.trained and spec.trained.uses_lora and not self.adapter_rank)
        return spec.learns and (is_merged or bool(spec.source.new_tokens))

    def next(self, kind: Kind, folder: Path | None = None) -> Shipment:
        """A new shipment. By default its folder is one of ours, which does not exist yet."""
        self._count += 1
        return Shipment(self._run, self._count, kind, folder or self.folder / str(self._count))

    def as_loaded(self) -> Shipment:
        """The model as it was loaded, from its own files."""
        source = self.role.spec.source
        if source.settings.adapter:
            return self.next("adapter", Path(source.settings.adapter))
        return self.next("weights", source.weights_folder)

    def write(self, weights: Weights) -> Shipment:
        """`weights` are the trained ones. The others come from the starting model's files."""
        shipment = self.next("adapter" if self.adapter_rank else "weights")
        if self.adapter_rank:
            self.on_main(weights, lambda named: self._save_adapter(named, shipment.folder))
        else:
            self.on_main(weights, lambda named: self.export(named).save_weights(shipment.folder))
        return shipment

    def write_model(self, weights: Weights) -> Path:
        """A whole model with its config and tokenizer, on which servers can start."""
        self.on_main(weights, lambda named: self.export(named).save_model(self.folder / "start"))
        return self.folder / "start"

    def export(self, weights: Weights) -> Export:
        return prepare_export(self.role.spec, weights, self.dtype, shares_tokenizer=True)

    def on_main(self, weights: Weights, take: Callable[[Iterator[tuple[str, Tensor]]], object]) -> None:
        """Gives the weights to `take` on the main rank. If that fails, every rank raises its error."""
        remaining, failures = iter(weights), []
        if self.ranks.is_main:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                take(remaining)
            except (RunError, UserError, OSError) as error:
                failures.append(error)
        deque(remaining, maxlen=0)  # every rank joins each gather

        def report() -> None:
            if failures:
                raise failures[0]

        self.ranks.on_main(report)

    def discard(self, shipment: Shipment) -> None:
        """Removes the files of a shipment that no server needs any more."""
        if self.ranks.is_main and shipment.folder.parent == self.folder:
            shutil.rmtree(shipment.folder, ignore_errors=True)

    def close(self) -> None:
        if self.ranks.is_main:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _save_adapter(self, weights: Weights, folder: Path) -> None:
        """peft's own format. Its `save_pretrained` would also write a model card, and needs a whole state."""
        matrices = {
            f"base_model.{name.replace('.default', '')}": weight.to(self.dtype).contiguous()
            for name, weight in weights
            if name.startswith("model.")  # and not the value head
        }
        self.role.engine.network.adapter.peft_config["default"].save_pretrained(folder)
        save_file(matrices, folder / ADAPTER_FILE)
