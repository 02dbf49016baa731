"""Skips the libraries' work that changes no result, and that would take much of a tiny run."""

import contextlib
import functools
from unittest import mock

import torch
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf

from alignlib.config.compose import presets
from alignlib.config.compose.experiment import SHIPPED
from alignlib.config.compose.overrides import parse_override

_compose, _normal = presets._compose, torch.nn.init._no_grad_normal_
_parsed = functools.cache(parse_override)
_trees = {}


@contextlib.contextmanager
def shortcuts():
    """Tests of composing must call `alignlib.compose` or `main`, outside this block."""
    with (
        mock.patch.object(presets, "_compose", _compose_from_copy),
        mock.patch.object(torch.nn.init, "_no_grad_normal_", _normal_unless_meta),
    ):
        yield


def _normal_unless_meta(tensor, *args, **kwargs):
    """A meta tensor has no values, yet torch is slow to draw them."""
    return tensor if tensor.is_meta else _normal(tensor, *args, **kwargs)


def _compose_from_copy(words):
    """Hydra merges each choice of shipped presets once, and applies the overrides to a copy."""
    stored = ConfigStore.instance().repo
    primary, beneath = (
        OmegaConf.to_container(stored[f"{name}.yaml"].node) for name in (presets.PRIMARY, presets.BENEATH)
    )
    if primary["hydra"]["searchpath"] != [f"file://{SHIPPED}"]:  # a test's own presets may change
        return _compose(words)
    key = repr((primary, beneath))
    if key not in _trees:
        _trees[key] = _compose([])
    config = OmegaConf.create(_trees[key], flags={"struct": True})
    try:
        ConfigLoaderImpl._apply_overrides_to_config([_parsed(word) for word in words], config)
    except HydraException:
        return _compose(words)  # for the product's own message
    return OmegaConf.to_container(config)
