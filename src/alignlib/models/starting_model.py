"""The model that a role starts from, with its weights left on disk until each is asked for."""

import copy
import re
from contextlib import nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from alignlib.core.errors import UserError
from alignlib.models.classes import scoring_class
from alignlib.models.loading import ModelSpec
from alignlib.models.stored_weights import StoredWeights, WeightFiles
from alignlib.models.vocabulary import add_embeddings, vocabulary_names, with_new_rows


class StartingModel:
    """What `load_network` would load before it adds an adapter: `skeleton` is the model, and `read` gives a weight."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        model = self._from_config(torch.float32)
        self.stored = StoredWeights(model, WeightFiles.of(spec.source))
        self._check_shapes(model)
        # A checkpoint may hold two different tensors for weights that its config ties, as flan-T5's does.
        self._untied = [tied for tied, origin in model.all_tied_weights_keys.items() if self._differ(tied, origin)]
        self.model = self.skeleton(torch.float32)
        self._vocabulary = vocabulary_names(self.model)
        self.aliases = aliases(self.model)

    def skeleton(self, dtype: torch.dtype, empty: Any = None, **options: Any) -> Any:
        """A new copy of the model on the meta device, with the same tied weights and vocabulary as in training.

        `empty` is the context to build it in, if not all of it is to be on that device.
        """
        model = self._from_config(dtype, empty, **options)
        if empty:  # which gives each name of a tied weight a weight of its own
            model.tie_weights()
        for name in self._untied:
            untie(model, name)
            del model.all_tied_weights_keys[name]
        add_embeddings(model, self.spec.source.new_tokens, nullcontext)
        return model

    def __contains__(self, name: str) -> bool:
        return any(alias in self.stored for alias in self.aliases.get(name, ()))

    def is_worked_out(self, name: str) -> bool:
        """Whether this is a constant that the checkpoint lacks, and that transformers computes as it loads."""
        if name in self or self.model.get_parameter_or_buffer(name).requires_grad:
            return False
        return any(re.search(pattern, name) for pattern in self.model._keys_to_ignore_on_load_missing or ())

    def read(self, name: str) -> Tensor:
        """A weight in fp32, which the caller may change."""
        source = self.spec.source
        if name not in self:
            raise UserError(f"{source.key}.path: {source.path} has no weights for {name}.")
        weight = self.stored.read(next(alias for alias in self.aliases[name] if alias in self.stored))
        return with_new_rows(weight, source.new_tokens) if name in self._vocabulary else weight

    def generation_config(self) -> Any:
        """The model's generation config, or else one from the keys of its config.json."""
        folder, load = self.spec.source.folder, transformers.GenerationConfig.from_pretrained
        try:
            return load(folder)
        except OSError:
            return load(folder, "config.json", _from_model_config=True)

    def _from_config(self, dtype: torch.dtype, empty: Any = None, config: Any = None, **options: Any) -> Any:
        source = self.spec.source
        config, model_class = config or copy.deepcopy(source.config), source.language_model_class
        if not self.spec.generates:
            config.num_labels, model_class = source.labels or 1, scoring_class(config)
        with empty or torch.device("meta"):
            return model_class.from_config(config, dtype=dtype, trust_remote_code=False, **options)

    def _differ(self, first: str, second: str) -> bool:
        stored = self.stored
        return first in stored and second in stored and not torch.equal(stored.read(first), stored.read(second))

    def _check_shapes(self, model: Any) -> None:
        source = self.spec.source
        for name, tensor in model.state_dict().items():
            if self.stored.shapes.get(name, tensor.shape) != tensor.shape:
                raise UserError(f"{source.key}.path: {name} of {source.path} does not have the shape in its config.")


def aliases(model: Any) -> dict[str, list[str]]:
    """For each name in a model's state, all the names of that tensor. Only a tied weight has several."""
    state = model.state_dict(keep_vars=True)
    names: dict[int, list[str]] = {}
    for name, tensor in state.items():
        names.setdefault(id(tensor), []).append(name)
    return {name: names[id(tensor)] for name, tensor in state.items()}


def untie(model: Any, name: str) -> None:
    """Gives a name a weight of its own."""
    path, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(path), leaf, nn.Parameter(model.get_parameter(name).detach().clone()))
