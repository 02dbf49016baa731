"""What is known of a model before its weights load: its config, its tokenizer and its fingerprint."""

import copy
import hashlib
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import SafetensorError, safe_open

from alignlib.core.errors import UserError, first_line
from alignlib.core.hub import commit_of
from alignlib.data.image_processor import ImageProcessor
from alignlib.data.tokenizer_changes import TokenizerChanges
from alignlib.models import classes, snapshots
from alignlib.models.architectures import Architecture
from alignlib.models.probing import Differs, probe, probe_sight
from alignlib.models.settings import ADAPTER_FILE, ModelSettings, TrainedModelSettings
from alignlib.models.sight import Sight

# The files of a model's folder that decide what it computes.
_HASHED_FILES = re.compile(r".*config\.json|(tokenizer|chat_template)\..*|.*\.safetensors|pytorch_model.*\.bin")


class _LoadedTokenizer(NamedTuple):
    tokenizer: Any
    base_size: int  # the tokens that the checkpoint itself has, before an adapter or a template adds any


@dataclass
class ModelSource:
    """A model's folder or hub repository, as one role of a run names it.

    The run's plan makes one for each role. It reads the config and the tokenizer on first use and keeps them, so that
    checks can be made without loading weights. `load_network` loads those. All parts of a hub model are of one commit.
    """

    key: str  # the config section that named it, for messages
    settings: ModelSettings
    tokenizer_changes: TokenizerChanges = field(default_factory=TokenizerChanges, init=False)  # the last adopted
    _origin: "ModelSource | None" = field(default=None, init=False, repr=False, compare=False)  # see `for_role`

    def for_role(self, key: str, settings: ModelSettings) -> "ModelSource":
        """A source for another role on this checkpoint, which shares this one's config and tokenizer.

        The tokenizer is one object, so changes that either source adopts hold for both. That suits a reference made
        from the policy, but not a critic made from a reward model, which must keep its own template. Nothing is shared
        that `settings` would load from other files, as when its adapter brings another tokenizer.
        """
        derived = ModelSource(key, settings)
        if (settings.path, settings.revision) == (self.settings.path, self.settings.revision):
            derived._origin = self
            if derived._adapter_tokenizer == self._adapter_tokenizer:
                derived.tokenizer_changes = self.tokenizer_changes
        return derived

    def adopt(self, changes: TokenizerChanges) -> None:
        """Gives the tokenizer the run's template and special tokens, in place."""
        changes.apply(self.tokenizer)
        self.tokenizer_changes = changes

    @property
    def path(self) -> str:
        assert self.settings.path
        return self.settings.path

    @cached_property
    def commit(self) -> str | None:
        """The commit of a hub model, which a job has already put in `settings.revision`. A folder has none."""
        if Path(self.path).exists():
            return None
        if self._origin:
            return self._origin.commit
        with self.explaining_failure("config"):
            return commit_of(self.path, self.settings.revision, "model")

    @cached_property
    def folder(self) -> Path:
        """The local folder that has the config, the tokenizer and the other small files."""
        with self.explaining_failure("config"):
            return snapshots.with_small_files(self.path, self.commit) if self.commit else Path(self.path)

    @cached_property
    def weights_folder(self) -> Path:
        """`folder`, once it also has the weights."""
        with self.explaining_failure("weights"):
            return snapshots.with_weights(self.path, self.commit) if self.commit else self.folder

    @cached_property
    def config(self) -> Any:
        """transformers' config of the model."""
        return self._origin.config if self._origin else self.load(transformers.AutoConfig, "config")

    @cached_property
    def architecture(self) -> Architecture:
        return probe(self.config)

    @cached_property
    def image_processor(self) -> ImageProcessor:
        """The model's own, with the run's `data.image_kwargs`. Read it only after `adopt`."""
        try:
            return ImageProcessor.load(self.folder, self.config, self.tokenizer_changes.image_kwargs)
        except (OSError, ValueError, KeyError, ImportError, AttributeError) as error:
            raise UserError(
                f"{self.key}.path: could not load the image processor of {self.path}: {first_line(error)} "
                "data.columns.images=false takes the text alone."
            ) from error

    @cached_property
    def sight(self) -> Sight:
        """How the model reads images. It is refused if it takes none, or if we cannot match its own forward pass."""
        fix = "Choose another model, or take the text alone with data.columns.images=false."
        if not self.takes_images:
            raise UserError(f"{self.key}.path: the rows have images, and {self.path} takes none. {fix}")
        try:
            return probe_sight(self.config, self.architecture, self.image_processor)
        except Differs as error:
            raise UserError(
                f"{self.key}.path: {self.path} cannot be given images here, since {error}. {fix}"
            ) from error

    @property
    def tokenizer(self) -> Any:
        """The adapter's tokenizer if it has one, or else the model's, with the changes that have been adopted."""
        return self._loaded_tokenizer.tokenizer

    @property
    def new_tokens(self) -> range:
        """The ids of the tokens that an adapter or the run's template added, which the checkpoint has not learnt."""
        return range(self._loaded_tokenizer.base_size, len(self.tokenizer))

    @cached_property
    def _loaded_tokenizer(self) -> _LoadedTokenizer:
        if self._origin and self._origin._adapter_tokenizer == self._adapter_tokenizer:
            return self._origin._loaded_tokenizer
        # transformers picks the tokenizer class of some models by their hub name, which only the config has.
        tokenizer = self.load(transformers.AutoTokenizer, "tokenizer", **{"config": self.config} if self.commit else {})
        base_size = len(tokenizer)
        # Given a folder without tokenizer files, transformers builds an empty tokenizer.
        if base_size <= len(tokenizer.all_special_tokens):
            raise UserError(f"{self.key}.path: {self.path} has no tokenizer. Save one there with save_pretrained.")
        if self.takes_images and "image" not in str(tokenizer.chat_template):
            tokenizer.chat_template = self._processors_template() or tokenizer.chat_template
        if self._adapter_tokenizer:
            with self.explaining_failure("adapter's tokenizer"):
                tokenizer = transformers.AutoTokenizer.from_pretrained(self._adapter_tokenizer, trust_remote_code=False)
        return _LoadedTokenizer(tokenizer, base_size)

    def _processors_template(self) -> str | None:
        """Older checkpoints keep the template that writes images in a file which only their processor reads."""
        file = self.folder / "chat_template.json"
        with self.explaining_failure("chat template"):
            return json.loads(file.read_bytes()).get("chat_template") if file.exists() else None

    @property
    def _adapter_tokenizer(self) -> str | None:
        """The adapter's folder, if it has a tokenizer. That holds the template and tokens that it was trained with."""
        adapter = self.settings.adapter
        return adapter if adapter and Path(adapter, "tokenizer_config.json").exists() else None

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens at which the model says that it stops: in its generation config, or else in its config."""
        try:
            config = transformers.GenerationConfig.from_pretrained(self.folder)
        except OSError:
            config = transformers.GenerationConfig.from_model_config(self.config)
        declared = config.eos_token_id
        return [token for token in (declared if isinstance(declared, list) else [declared]) if token is not None]

    @property
    def takes_images(self) -> bool:
        return classes.takes_images(self.config)

    @property
    def is_causal(self) -> bool:
        """Whether the model is decoder-only."""
        return classes.is_causal(self.config)

    @property
    def language_model_class(self) -> Any:
        """The transformers class that loads the model with its language-model head."""
        return classes.language_model_class(self.config)

    @property
    def labels(self) -> int:
        """The number of outputs of a sequence classifier, or 0 for any other model."""
        is_classifier = any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ())
        return self.config.num_labels if is_classifier else self.adapter_labels

    @cached_property
    def uses_dora(self) -> bool:
        if not self.settings.adapter:
            return isinstance(self.settings, TrainedModelSettings) and self.settings.lora.dora
        with self.explaining_failure("adapter"):
            return bool(json.loads(Path(self.settings.adapter, "adapter_config.json").read_bytes()).get("use_dora"))

    @cached_property
    def adapter_labels(self) -> int:
        """The number of outputs of a score head that is saved with the adapter, or 0."""
        if not self.settings.adapter:
            return 0
        with self.explaining_failure("adapter"), safe_open(Path(self.settings.adapter) / ADAPTER_FILE, "pt") as file:
            heads = [name for name in file.keys() if name.endswith(".score.weight")]  # noqa: SIM118
            return file.get_slice(heads[0]).get_shape()[0] if heads else 0

    @cached_property
    def skeleton(self) -> Any:
        """The model on the meta device, from the config alone."""
        generates = self.is_causal or (self.config.is_encoder_decoder and not self.labels)
        model_class = self.language_model_class if generates else transformers.AutoModelForSequenceClassification
        with torch.device("meta"):
            return model_class.from_config(copy.deepcopy(self.config))

    @cached_property
    def weight_shapes(self) -> dict[str, torch.Size]:
        """The shape of each weight by its name."""
        return {name: weight.shape for name, weight in self.skeleton.named_parameters()}

    @property
    def weight_sizes(self) -> list[int]:
        """The number of elements in each weight."""
        return [shape.numel() for shape in self.weight_shapes.values()]

    @property
    def dropout_keys(self) -> list[str]:
        """The keys of the model's config that hold dropout rates. Each architecture has its own names for them."""
        return [
            key
            for key, value in self.config.get_text_config().to_dict().items()
            if re.search("dropout|pdrop", key) and type(value) in (int, float)
        ]

    @property
    def depth(self) -> int:
        """The number of blocks in the model, or in its decoder."""
        return getattr(self.config, "num_decoder_layers", None) or self.config.get_text_config().num_hidden_layers

    @property
    def context(self) -> float:
        """The most tokens that a row may have. It is infinite for a model that states no limit."""
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None) or math.inf
        if self.is_causal or self.config.is_encoder_decoder:
            return positions
        # Encoders such as RoBERTa reserve positions, which only their tokenizer's limit allows for.
        return min(positions, self.tokenizer.model_max_length)

    def load(self, loader: Any, what: str, **options: Any) -> Any:
        """Calls `loader.from_pretrained` on local files, and never runs the repository's code.

        `what` is the part: `config`, `tokenizer` or `weights`.
        """
        folder = self.weights_folder if what == "weights" else self.folder
        with self.explaining_failure(what):
            loaded = loader.from_pretrained(str(folder), trust_remote_code=False, **options)
        if self.commit:  # what is saved from it must name the model, not its place in the cache
            part: Any = loaded[0] if isinstance(loaded, tuple) else loaded
            part.name_or_path = self.path
            if hasattr(part, "config"):
                part.config.name_or_path = self.path
        return loaded

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the model by content: a hub commit or a hash of a folder's files, and a hash of any adapter."""
        base = self.commit or _hash_folder(Path(self.path))
        return f"{base}+{_hash_folder(Path(self.settings.adapter))}" if self.settings.adapter else base

    @contextmanager
    def explaining_failure(self, what: str) -> Iterator[None]:
        """Turns a library's failure to load a part of the model into a message that names the key."""
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            if isinstance(error, OSError) and not Path(self.path).exists():
                revision = f" --revision {self.settings.revision}" if self.settings.revision else ""
                raise UserError(
                    f"{self.key}.path: could not download the {what} of {self.path} ({first_line(error)})\n"
                    "Check the name and the network, and run `hf auth login` if the model is gated. Or fetch it "
                    f"elsewhere with `hf download {self.path}{revision} --local-dir DIR` and set "
                    f"{self.key}.path=DIR."
                ) from error
            raise UserError(
                f"{self.key}.path: could not load the {what} of {self.path}: {first_line(error)}"
            ) from error


def _hash_folder(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if _HASHED_FILES.fullmatch(path.name):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
