"""The config sections that describe a model and how it samples.

Stored data depends on these classes. A checkpoint holds the fields of the model settings, and the names of cached
responses hash the `repr` of `SamplingSettings`, so a new field there would orphan them.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from alignlib.core.bounds import BelowOne, Count, Natural, NonNegative, Positive, PositiveFraction
from alignlib.core.errors import Problem

ADAPTER_FILE = "adapter_model.safetensors"

Precision = Literal["auto", "fp32", "bf16", "fp16"]
Offload = Literal["none", "cpu", "nvme"]
# Lets a single value stand for a list of one.
_OneOrMany = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])


@dataclass
class ModelSettings:
    """The keys that every model role has: where its weights come from, and how they are placed."""

    path: str | None = None  # a hub name or a folder
    revision: str | None = None  # a branch, tag or commit on the hub
    adapter: str | None = None  # the folder of a saved LoRA adapter; a trained role goes on training it
    quantization: Literal["none", "4bit", "8bit"] = "none"
    # This role's own layout. null takes the value in `parallel`.
    zero_stage: Literal[0, 1, 2, 3] | None = None
    offload_params: Offload | None = None
    precision: Precision | None = None


@dataclass
class FrozenModelSettings(ModelSettings):
    """The keys of a role that is never trained: a reference, a reward model or a teacher."""

    tensor_parallel: Literal[1] | None = None  # 1 keeps it whole while the other roles are split


@dataclass
class ServedChoice:
    """One of `teacher.choices`."""

    url: str
    path: str | None = None  # for its tokenizer and template; by default `teacher.path`


@dataclass
class TeacherSettings(FrozenModelSettings):
    """The keys of a teacher. One that is served is never loaded, and `path` gives only its tokenizer and template."""

    url: str | None = None  # of a vLLM server that runs it
    column: str | None = None  # whose value chooses a row's teacher
    choices: dict[str, ServedChoice] = field(default_factory=dict)  # the served teacher for each value
    token_variable: str | None = None  # the environment variable that holds the servers' API key
    timeout: Positive = 600.0  # the seconds that one answer may take
    retries: Natural = 3
    concurrency: Count = 32  # the most requests that a rank has waiting

    @property
    def is_served(self) -> bool:
        return bool(self.url or self.choices)

    @property
    def servers(self) -> dict[str, tuple[str, str]]:
        """Each server's config section and URL, by the column's value."""
        chosen = {value: (f"teacher.choices.{value}", choice.url) for value, choice in self.choices.items()}
        return {"": ("teacher", self.url)} if self.url else chosen


@dataclass
class LoraSettings:
    """The keys of a new LoRA adapter. A saved adapter brings its own shape."""

    rank: Natural = 0  # above 0 turns LoRA on
    alpha: Positive | None = None  # by default the rank, which makes the scale 1
    target_modules: list[str] | str = "all-linear"
    modules_to_save: list[str] = field(default_factory=list)  # trained in full
    lr: NonNegative | None = None  # of the LoRA matrices; by default the optimizer's
    dropout: BelowOne = 0.0
    target_parameters: list[str] = field(default_factory=list)  # bare weights, such as `experts.down_proj`
    dora: bool = False  # each adapted matrix also learns the length of each of its rows
    rslora: bool = False  # the scale is alpha / sqrt(rank), not alpha / rank


@dataclass
class TrainedModelSettings(ModelSettings):
    """The keys of a role that is trained: the policy or a critic."""

    offload_optimizer: Offload | None = None
    gradient_checkpointing: bool | None = None  # by default only if the run would not fit without it
    frozen_layers: Natural = 0  # the first blocks, with the embeddings and any encoder
    dropout: BelowOne = 0.0  # in the passes of updates alone
    lora: LoraSettings = field(default_factory=LoraSettings)
    router_loss_coef: NonNegative | None = None  # of an MoE's balancing loss; by default the config's in SFT, else 0
    freeze_router: bool = False
    train_vision: bool = False  # the vision tower and its projector learn too

    @property
    def drops_out(self) -> bool:
        return bool(self.dropout or self.lora.dropout)

    @property
    def uses_lora(self) -> bool:
        return bool(self.lora.rank or self.adapter)


@dataclass
class SamplingSettings:
    """The keys of sampling during training. The generation config of the checkpoint is ignored."""

    max_new_tokens: Count = 32
    temperature: Positive = 1.0
    top_k: Natural = 0  # 0 is off
    top_p: PositiveFraction = 1.0
    cache_tokens: Count | None = None  # the key-value cache of one device; by default what a GPU has free
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], _OneOrMany] = field(default_factory=list)  # strings
    stop_tokens: Annotated[list[int | str], _OneOrMany] = field(default_factory=list)  # more of them, as text or ids


@dataclass
class DecodingSettings(SamplingSettings):
    """How text is written in evaluating and generating, where it need not follow the model's distribution."""

    max_new_tokens: Count = 512
    max_length: Count = 512  # of prompt and response together; for an encoder-decoder, of the response
    no_repeat_ngram: Natural = 6  # 0 is off
    repetition_penalty: Positive = 1.0
    greedy: bool = False
    beams: Count = 1

    def __post_init__(self) -> None:
        # The messages leave out `eval.`, since `alignlib generate` takes these keys as `sampling.*`.
        neutral = {"temperature": 1, "top_k": 0, "top_p": 1}
        in_use = [f"eval.sampling.{name}" for name, value in neutral.items() if getattr(self, name) != value]
        if self.searches and in_use:
            raise Problem(
                in_use[0],
                "Greedy and beam search draw nothing at random. Remove sampling.temperature, .top_k and .top_p.",
                also=[*in_use[1:], "eval.sampling.greedy" if self.greedy else "eval.sampling.beams"],
            )
        if self.beams > 1 and self.stop:
            raise Problem(
                "eval.sampling.stop",
                "Beam search cannot stop at a string. Use sampling.stop_tokens in place of sampling.stop.",
                also=["eval.sampling.beams"],
            )

    @property
    def searches(self) -> bool:
        """Whether the text is chosen by greedy or beam search, with no random numbers."""
        return self.greedy or self.beams > 1
