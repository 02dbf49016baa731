"""The one mechanism that replaces a module's forward."""

import itertools

import pytest
from torch import nn

from alignlib.models.forwards import Stage, wrap_forward, wrapped_forward


def naming(name, applied=None):
    """A wrapper that appends its name to the list that the module returns, and notes each time it is applied."""

    def wrapper(forward):
        if applied is not None:
            applied.append(name)
        return lambda names: [*forward(names), name]

    return wrapper


def test_wrappers_nest_by_stage_in_whatever_order_they_are_added():
    for stages in itertools.permutations(Stage):
        module = nn.Identity()
        for stage in stages:
            wrap_forward(module, stage, naming(stage.name))
        assert module([]) == [stage.name for stage in sorted(Stage)]


def test_a_second_wrapper_at_one_stage_replaces_the_first():
    module = nn.Identity()
    wrap_forward(module, Stage.KERNEL, naming("first"))
    wrap_forward(module, Stage.KERNEL, naming("second"))
    assert module([]) == ["second"]


def test_a_temporary_wrapper_goes_after_an_error_and_compiles_nothing_again():
    module, applied = nn.Identity(), []
    wrap_forward(module, Stage.COMPILE, naming("compiled", applied))
    with pytest.raises(ZeroDivisionError), wrapped_forward(module, Stage.REMEMBER, naming("remembered")):
        assert module([]) == ["compiled", "remembered"]
        raise ZeroDivisionError
    assert module([]) == ["compiled"]
    assert applied == ["compiled"]
