"""What is known of a model before its weights load."""

import copy
import hashlib
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from alignlib.core.errors import UserError, first_line
from alignlib.data.tokenizer_changes import TokenizerChanges
from alignlib.models.settings import ADAPTER_FILE, ModelSettings


@dataclass
class ModelSource:
    key: str  # the config section that named it, for messages
    settings: ModelSettings
    dialect: TokenizerChanges = field(default_factory=TokenizerChanges, init=False)
    new_tokens: range = field(default=range(0), init=False)  # the ids of those that the dialect added

    def adopt(self, dialect: TokenizerChanges) -> None:
        size = len(self.tokenizer)
        first = self.new_tokens.start or size
        dialect.apply(self.tokenizer)
        self.dialect, self.new_tokens = dialect, range(first, len(self.tokenizer))

    @property
    def path(self) -> str:
        assert self.settings.path
        return self.settings.path

    @cached_property
    def config(self) -> Any:
        return self.load(transformers.AutoConfig, "config")

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self.load(transformers.AutoTokenizer, "tokenizer")
        # Given a folder without tokenizer files, transformers builds an empty tokenizer.
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise UserError(f"{self.key}.path: {self.path} has no tokenizer. Save one there with save_pretrained.")
        if self.settings.adapter and Path(self.settings.adapter, "tokenizer_config.json").exists():
            # It holds the template that the adapter was trained with, and any tokens that were added for it.
            with self._explained("adapter's tokenizer"):
                own = transformers.AutoTokenizer.from_pretrained(self.settings.adapter, trust_remote_code=False)
            self.new_tokens = range(len(tokenizer), len(own))
            return own
        return tokenizer

    @property
    def is_causal(self) -> bool:
        kind = self.config.model_type
        encoder = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES or self.config.is_encoder_decoder
        return kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not encoder

    @property
    def generator(self) -> Any:
        """The class that loads it as a language model."""
        return (
            transformers.AutoModelForSeq2SeqLM if self.config.is_encoder_decoder else transformers.AutoModelForCausalLM
        )

    @property
    def labels(self) -> int:
        """The outputs of a sequence classifier, or 0 for any other model."""
        classifier = any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ())
        return self.config.num_labels if classifier else self.adapter_labels

    @cached_property
    def adapter_labels(self) -> int:
        """The outputs of a score head that the saved adapter brings along, or 0."""
        if not self.settings.adapter:
            return 0
        with self._explained("adapter"), safe_open(Path(self.settings.adapter) / ADAPTER_FILE, "pt") as file:
            heads = [name for name in file.keys() if name.endswith(".score.weight")]  # noqa: SIM118
            return file.get_slice(heads[0]).get_shape()[0] if heads else 0

    @cached_property
    def weight_shapes(self) -> dict[str, torch.Size]:
        """From the config alone."""
        generates = self.is_causal or (self.config.is_encoder_decoder and not self.labels)
        kind = self.generator if generates else transformers.AutoModelForSequenceClassification
        with torch.device("meta"):
            return {name: each.shape for name, each in kind.from_config(copy.deepcopy(self.config)).named_parameters()}

    @property
    def weight_sizes(self) -> list[int]:
        return [shape.numel() for shape in self.weight_shapes.values()]

    @property
    def dropout_keys(self) -> list[str]:
        """Each architecture has its own names for them."""
        return [
            key
            for key, value in self.config.to_dict().items()
            if re.search("dropout|pdrop", key) and type(value) in (int, float)
        ]

    @property
    def depth(self) -> int:
        """Its blocks, or those of its decoder."""
        return getattr(self.config, "num_decoder_layers", None) or self.config.get_text_config().num_hidden_layers

    @property
    def context(self) -> float:
        """The most tokens that a row may have."""
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None) or math.inf
        # Encoders such as RoBERTa reserve positions, which only their tokenizer's limit allows for.
        return (
            positions
            if self.is_causal or self.config.is_encoder_decoder
            else min(positions, self.tokenizer.model_max_length)
        )

    def shares_tokens_with(self, other: "ModelSource") -> bool:
        """A padding token may differ: reward models often add one, and it is never sampled from the other."""
        mine, theirs = self.tokenizer.get_vocab(), other.tokenizer.get_vocab()
        extra = {token for token, _ in mine.items() - theirs.items()}
        return theirs.items() <= mine.items() and extra <= {self.tokenizer.pad_token}

    def load(self, loader: Any, what: str, **options: Any) -> Any:
        with self._explained(what):
            return loader.from_pretrained(
                self.path, revision=self.settings.revision, trust_remote_code=False, **options
            )

    @cached_property
    def fingerprint(self) -> str:
        """A hub model's commit or a hash of a folder's weights, configs and tokenizer, and a hash of any adapter."""
        if Path(self.path).is_dir():
            own = _hash_folder(Path(self.path))
        else:
            config = transformers.utils.cached_file(self.path, "config.json", revision=self.settings.revision)
            own = Path(config).parent.name
        return f"{own}+{_hash_folder(Path(self.settings.adapter))}" if self.settings.adapter else own

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            if isinstance(error, OSError) and not Path(self.path).exists():
                raise UserError(
                    f"{self.key}.path: could not download the {what} of {self.path} ({first_line(error)})\n"
                    "Check the name and the network, and run `hf auth login` if the model is gated. Or fetch it "
                    f"elsewhere with `hf download {self.path} --local-dir DIR` and set {self.key}.path=DIR."
                ) from error
            raise UserError(
                f"{self.key}.path: could not load the {what} of {self.path}: {first_line(error)}"
            ) from error


def _hash_folder(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if re.fullmatch(
            r".*config\.json|(tokenizer|chat_template)\..*|.*\.safetensors|pytorch_model.*\.bin", path.name
        ):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
