"""`lora.rank=0` turns LoRA off, and a forgotten rank is still refused."""

import re

import pytest
from omegaconf import OmegaConf

from alignlib import Run, UserError, compose

LORA = "model: {lora: {rank: 4, alpha: 32, dropout: 0.1}}"


def arguments_of(layers, folder):
    """Each layer is a file's text, or an override."""
    for number, layer in enumerate(layers):
        if ": " in layer:
            (folder / f"{number}.yaml").write_text(layer)
        yield str(folder / f"{number}.yaml") if ": " in layer else layer


def saved(*arguments):
    return OmegaConf.to_yaml(compose(arguments))


@pytest.mark.parametrize(
    "layers",
    [
        [LORA, "model.lora.rank=0"],
        ["model.lora.alpha: 32", "model.lora.rank=0"],
        [LORA, "model.lora.rank: 0"],
        ["model.lora.alpha=32", "model.lora.rank=0"],  # as in a sweep over ranks
    ],
)
def test_a_rank_of_zero_turns_the_other_keys_off(layers, tmp_path):
    assert compose(list(arguments_of(layers, tmp_path))) == compose()


def test_a_saved_config_can_have_its_lora_turned_off(tmp_path):
    layers = [saved("model.lora.rank=4", "model.lora.alpha=32"), "model.lora.rank=0"]
    assert compose(list(arguments_of(layers, tmp_path))) == compose()


def test_a_forgotten_rank_is_refused(tmp_path):
    edited = saved().replace("alpha: null", "alpha: 32", 1)
    released = re.sub(r" +(target_parameters|dora|rslora): .*\n", "", edited)  # which had fewer keys
    for layers in (["model.lora.alpha=32"], [saved(), "model.lora.alpha=32"], [edited], [released]):
        with pytest.raises(UserError, match="act only with a rank"):
            compose(list(arguments_of(layers, tmp_path)))
    config = compose()
    config.model.lora.alpha = 32
    with pytest.raises(UserError, match="act only with a rank"):
        Run(config)
