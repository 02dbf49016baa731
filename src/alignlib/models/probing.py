"""Finding which paths are right for a model, by trying each against the model's own forward pass.

The trial is on a small random copy, so it needs no weights, takes a fraction of a second, and gives every rank the same
answer. The copy keeps every block, and its rows are longer than its windows and than any switch of its RoPE.
"""

import copy
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, get_args

import torch
import transformers
from torch import Tensor

from alignlib.core.batch import Image, Record, Row
from alignlib.core.errors import first_line
from alignlib.data.image_processor import ImageProcessor
from alignlib.data.images import opened
from alignlib.models.architectures import Architecture
from alignlib.models.blocks import blocks_of
from alignlib.models.classes import decoder_of, is_causal, language_model_class, takes_images, trunk_of
from alignlib.models.experts import routers_of
from alignlib.models.kernels.attention import IMPLEMENTATION, Mix, Packed
from alignlib.models.network import Network
from alignlib.models.own_cache import OwnCache
from alignlib.models.recurrent import RecurrentStates, mixers_of
from alignlib.models.shrinking import REACH, random_model, shrunken
from alignlib.models.sight import MutualIn, Sight
from alignlib.models.stages import HandOver, PipelineCut
from alignlib.models.stretches import Stretch

TOLERANCE = 1e-4  # of a state's length. Rounding gives about 1e-6, and rows that leak into each other 1e-2 or more.
CPU = torch.device("cpu")
_found: dict[tuple[type, str], Architecture] = {}
_mutual_in: dict[tuple[str, str], MutualIn] = {}
_why_no_pipeline: dict[str, str | None] = {}


class Differs(Exception):
    """A path does not give what the model's own forward pass does."""


def packed_attention(config: Any) -> Any:
    """The `attn_implementation` that packs the language model, and leaves any tower its own."""
    text = [key for key in config.sub_configs if getattr(config, key) is config.get_text_config()]
    return dict.fromkeys(text, IMPLEMENTATION) if takes_images(config) else IMPLEMENTATION


def probe(config: Any) -> Architecture:
    """What is right for a config. A model that cannot be shrunk takes the general path, untried."""
    if not is_causal(config):
        return Architecture(config.model_type, why_slow="it is not decoder-only")
    if (key := (type(config), config.to_json_string())) not in _found:
        with _quietly():
            _found[key] = _probed(config)
    return _found[key]


def _probed(config: Any) -> Architecture:
    slow = Architecture(config.model_type)
    try:
        trial = _trial_of(config)
    except Differs as error:
        return replace(slow, why_slow=str(error))
    decoder = decoder_of(trial.model)
    blocks = blocks_of(decoder)
    slow = replace(slow, has_experts=bool(routers_of(decoder)))
    fast = replace(slow, packs=True, is_recurrent=any(map(mixers_of, blocks)))
    may_trim = blocks and hasattr(blocks[-1], "mlp") and not fast.has_experts and trial.runs_last(blocks)
    if may_trim and not _failure(trial.packed, trimmed := replace(fast, trims=True)):
        return trimmed
    if not (why_slow := _failure(trial.packed, fast)):
        return fast
    slow = replace(slow, why_slow=why_slow, pads=not _failure(trial.padded, slow))
    if not slow.pads and (why_refused := _failure(trial.alone, slow)):
        return replace(slow, why_refused=why_refused)
    return replace(slow, has_own_cache=not _failure(trial.cached, slow))


def why_no_pipeline(config: Any, architecture: Architecture) -> str | None:
    """Why a model that packs cannot be cut between its blocks, or None if it can."""
    if (key := config.to_json_string()) not in _why_no_pipeline:
        with _quietly():
            failure = _failure(_trial_of(config).staged, architecture)
        _why_no_pipeline[key] = f"a block needs more than the block before it made ({failure})" if failure else None
    return _why_no_pipeline[key]


def _trial_of(config: Any) -> "_Trial":
    """With narrow blocks, or if the model's code cannot take our sizes, with its own if they are small."""
    try:
        return _Trial(_copy_of(config, narrow=True))
    except Exception as error:
        with suppress(Exception):
            return _Trial(_copy_of(config, narrow=False))
        raise Differs(f"no small copy of it could be tried ({first_line(error)})") from error


def _copy_of(config: Any, narrow: bool, same_tokens: bool = False) -> Any:
    small = shrunken(config, narrow, same_tokens=same_tokens)
    kind = language_model_class(small)._model_mapping[type(small)]
    own = small if kind.config_class is type(small) else small.get_text_config()
    return random_model(kind, own, attn_implementation="eager", experts_implementation="eager")


def _failure(check: Callable[..., None], *arguments: Any) -> str:
    """Why a check fails, or nothing if it passes."""
    try:
        check(*arguments)
    except Exception as error:  # a model may fail in any way on arguments that it was not written for
        return first_line(error) or type(error).__name__
    return ""


class _Trial:
    """A small model, some rows, and what the model's own forward pass gives its head for each of them alone."""

    def __init__(self, model: Any) -> None:
        self.model = model
        size, draws = model.config.get_text_config().vocab_size, random.Random(0)

        def tokens(count: int) -> list[int]:
            return [draws.randrange(size // 2, size) for _ in range(count)]  # special tokens have the low ids

        shared = tokens(REACH // 2)
        self.rows = [Row(tokens(3), tokens(3)), *(Row(shared, tokens(n)) for n in (REACH + 9, REACH + 2, REACH // 2))]
        self.expected = [_head_inputs(model, row) for row in self.rows]

    def runs_last(self, blocks: list[Any]) -> bool:
        """Whether each block runs once and in order. Some models go through theirs several times."""
        calls: list[Any] = []
        with ExitStack() as hooks:
            for block in blocks:
                hooks.enter_context(block.register_forward_hook(lambda own, *_: calls.append(own)))
            self.model(input_ids=torch.tensor([self.rows[0].prompt]), use_cache=False)
        return calls == blocks

    def staged(self, architecture: Architecture) -> None:
        """Runs the rows through a pipeline that has a stage for each block."""
        blocks = blocks_of(decoder_of(self.model))
        if not self.runs_last(blocks):
            raise Differs("its blocks do not each run once")
        network, made = _network(self.model, architecture), list[Tensor]()
        cut = PipelineCut(range(len(blocks) + 1), 0, lambda _: made.pop())
        for cut.stage in range(len(blocks)):
            cut.apply(network.model)
            try:
                _compare(network.at_targets(self.rows), torch.cat(self.expected))
            except HandOver as ended:
                made.append(ended.states)
                if ended.states.shape[-1] != network.hidden_size:
                    raise Differs("its states are not of its hidden size") from None

    def packed(self, architecture: Architecture) -> None:
        network = _network(self.model, architecture)
        _compare(network.at_targets(self.rows), torch.cat(self.expected))
        if architecture.is_recurrent:
            row = self.rows[1].prompt
            network.packed([Stretch(row)], _Stepping([len(row)], config=network.model.config))

    def padded(self, architecture: Architecture) -> None:
        _compare(_network(self.model, architecture).at_targets(self.rows), torch.cat(self.expected))

    def alone(self, architecture: Architecture) -> None:
        _compare(_network(self.model, architecture).at_targets(self.rows[1:2]), self.expected[1])

    def cached(self, architecture: Architecture) -> None:
        network = _network(self.model, replace(architecture, has_own_cache=True))
        index = 3 if network.rope_switch else 2  # no sampled row crosses the switch
        row, batch = self.rows[index], OwnCache(network)
        states = [batch.prefill([row.prompt[::-1], row.prompt])[1]]
        batch.keep([1, 1, 0])
        states += [batch.step(torch.tensor([token] * 3))[1] for token in row.response[:-1]]
        _compare(torch.stack(states), self.expected[index])


@dataclass(frozen=True)
class _Stepping(Packed):
    """The pattern of one row, which also decodes each mixer's input as the sampler would, and compares the two."""

    config: Any = None

    def mix(self, layer: torch.nn.Module, run: Mix, hidden: Tensor) -> Tensor:
        whole, states = run(hidden, None), RecurrentStates(self.config)
        states.prefill("long", layer, run, hidden[:, :5])
        states.prefill("short", layer, run, hidden[:, :1])
        for places in ({"long": 5, "short": 1}, {"new": 0, "short": 2, "long": 6}):
            states.begin(list(places))
            _compare(states.step(layer, run, hidden[:, list(places.values())]), whole[:, list(places.values())])
        return whole


def probe_sight(config: Any, architecture: Architecture, processor: ImageProcessor) -> Sight:
    """How a model reads images in a packed pass. Raises `Differs` if no way that we have gives its own results."""
    if not architecture.packs:
        raise Differs(f"its rows cannot be packed: {architecture.why_slow}")
    if (key := (config.to_json_string(), processor.settings)) not in _mutual_in:
        _mutual_in[key] = _probed_sight(config, architecture, processor).mutual_in
    return Sight(processor, config.image_token_id, _mutual_in[key])


def _probed_sight(config: Any, architecture: Architecture, processor: ImageProcessor) -> Sight:
    failures = []
    with _quietly():
        for narrow in (True, False):
            try:
                model = _copy_of(config, narrow, same_tokens=True)
                rows, expected = _rows_with_images(model, processor)
            except Exception as error:
                failures.append(f"no small copy of it could be tried ({first_line(error)})")
                continue
            for mutual_in in get_args(MutualIn):
                sight = Sight(processor, config.image_token_id, mutual_in)
                if not (failure := _failure(_check_states, _network(model, architecture, sight), rows, expected)):
                    return sight
                failures.append(failure)
            break
    raise Differs(failures[0])


def _rows_with_images(model: Any, processor: ImageProcessor) -> tuple[list[Row], Tensor]:
    """Rows with an image, with none and with two, and their states when the processor gives each to the model."""
    wide, tall = Image("wide", "", (96, 48)), Image("tall", "", (40, 64))
    mark, tokenizer = processor.placeholder, processor.processor.tokenizer
    response = tokenizer.encode("so it is", add_special_tokens=False)
    rows, expected = [], []
    for text, images in ((f"a {mark}\nb", (wide,)), ("a b", ()), (f"{mark} {mark} b", (tall, wide))):
        pictures = {"images": [list(map(opened, images))]} if images else {}
        inputs = processor.processor(text=[text], **pictures, add_special_tokens=False, return_tensors="pt")
        ids = inputs.pop("input_ids")[0].tolist()
        if images and ids != tokenizer.encode(processor.expanded([text], images)[0], add_special_tokens=False):
            raise Differs("its processor changes the text around an image")
        for name in inputs.keys() & {"attention_mask", "token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(response)), value=name == "attention_mask")
        rows.append(Row(ids, response, record=Record("", images=images)))
        expected.append(_head_inputs(model, rows[-1], **inputs))
    return [rows[0], *rows], torch.cat([expected[0], *expected])  # the first is there twice, to share its prompt


def _network(model: Any, architecture: Architecture, sight: Sight | None = None) -> Network:
    own = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    if architecture.packs:
        decoder_of(own).config._attn_implementation = IMPLEMENTATION
    return Network(own, architecture, 0, None, None, None, CPU, (lambda: sight) if sight else None)


def _head_inputs(model: Any, row: Row, **inputs: Any) -> Tensor:
    """[targets, hidden]: the trunk's final states in the model's own forward pass over the whole row."""
    found: list[Tensor] = []
    with trunk_of(model).register_forward_hook(lambda _, given, output: found.append(output[0])):
        model(input_ids=torch.tensor([row.prompt + row.response]), use_cache=False, **inputs)
    if not found:  # its forward pass calls a part of the trunk
        found.append(trunk_of(model)(input_ids=torch.tensor([row.prompt + row.response]), use_cache=False)[0])
    states = found[0][0, len(row.prompt) - 1 : -1]
    if not states.isfinite().all():
        raise ValueError("its states are not finite")
    return states


def _check_states(network: Network, rows: list[Row], expected: Tensor) -> None:
    _compare(network.at_targets(rows), expected)


def _compare(actual: Tensor, expected: Tensor) -> None:
    error = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-9)).max().item()
    if actual.shape != expected.shape or not error <= TOLERANCE:
        raise Differs(f"a trial differs from its own forward pass by {error:.1%}")


@contextmanager
def _quietly() -> Iterator[None]:
    """What transformers says of the small copy would only mislead."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    finally:
        transformers.logging.set_verbosity(level)
