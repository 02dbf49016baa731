"""What a job asks of its models, as far as their memory depends on it."""

from dataclasses import dataclass, field

from alignlib.models.loading import ModelSpec

PAGE_SIZE = {"cpu": 16, "cuda": 128}  # tokens in a page of the sampler's cache; a GPU's is a block of FlexAttention
MOST_ROWS = {"cpu": 256, "cuda": 512}  # in a decoding step, each with several tensors as wide as the vocabulary


@dataclass(frozen=True)
class Sampling:
    """One rollout, if no response stops early."""

    roles: tuple[str, ...] = ("model",)  # the keys of the models that decode it in step
    rows: int = 1  # over all ranks
    length: int = 1  # of the longest prompt with its response
    prompt_tokens: float = 1  # of all distinct prompts
    cache_tokens: int | None = None  # the user's setting


@dataclass(frozen=True)
class Workload:
    """The sizes of a job's batches and optimizers. `training/workload.py` makes it from the data and the settings.

    Tokens are counted over all ranks, and a prompt that rows share counts once. The default is one token, for checks
    that cannot read the data.
    """

    step_rows: int = 1
    step_tokens: float = 1  # of a large step
    update_share: float = 1.0  # of a step's rows, in one optimizer update
    target_share: float = 1.0  # of the tokens, those at which the head runs
    longest_row: int = 1
    longest_example: int = 1  # the most tokens that must run in one pass, such as both rows of a pair
    group: int = 1  # the rows of that example
    shares_prompts: bool = False  # whether several rows have one prompt
    reads_teacher_logits: bool = False
    has_images: bool = False
    micro_batch_tokens: int | None = None  # the user's setting
    optimizer_states: dict[str, float] = field(default_factory=dict)  # fp32 numbers for each trained weight, by role
    samplings: tuple[Sampling, ...] = ()
    brief_specs: tuple[ModelSpec, ...] = ()  # models that are loaded alone, and freed before the others load


@dataclass(frozen=True)
class Passes:
    """How forward passes run. `engines/auto.py` chooses whatever the user has left open."""

    training_tokens: int  # the micro-batch of an update
    scoring_tokens: int  # that of a pass with no gradient
    checkpointing: bool = False  # for the trained roles whose own `gradient_checkpointing` is null

    def checkpoints(self, spec: ModelSpec) -> bool:
        """Whether this role runs with gradient checkpointing."""
        if not (spec.trained and spec.learns):
            return False
        own = spec.trained.gradient_checkpointing
        return self.checkpointing if own is None else own

    def tokens_of(self, spec: ModelSpec) -> int:
        """The micro-batch of a role's updates and prefills, or of all passes if it does not learn."""
        return self.training_tokens if spec.learns else self.scoring_tokens
