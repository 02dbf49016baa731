"""Decoding with a model's own key-value cache, for the models that cannot be packed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from alignlib.models.network import Network, Tokens


class OwnCache:
    """A batch of a causal model, from prompts of one length. `prefill` and `step` return [rows, hidden]."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.cache: dict[str, Any] = {}

    def prefill(self, prompts: Tokens) -> Tensor:
        self.ids = self.network.tensor(prompts)
        return self._run()

    def step(self, tokens: Tensor) -> Tensor:
        self.ids = torch.cat([self.ids, tokens[:, None]], dim=1)
        return self._run()

    def keep(self, slots: Sequence[int]) -> None:
        kept = self.network.tensor(slots)
        self.ids = self.ids[kept]
        for cache in self.cache.values():
            cache.reorder_cache(kept)

    def _run(self) -> Tensor:
        # A model that returns no cache of transformers' common kind reads the whole row again.
        ids, network = self.ids[:, -1:] if self.cache else self.ids, self.network
        caches = network.architecture.has_own_cache and network.model._supports_default_dynamic_cache()
        outputs = network.trunk(input_ids=ids, use_cache=caches, **self.cache)
        self.cache = {name: value for name, value in outputs.items() if caches and isinstance(value, Cache)}
        return outputs.last_hidden_state[:, -1]
