"""The files of a starting model that belong in its export too, beside those that transformers writes."""

import fnmatch
import json
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from alignlib.models.source import ModelSource

logger = logging.getLogger(__name__)


def _in_any_case(*patterns: str) -> list[str]:
    return ["".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in pattern) for pattern in patterns]


# The files to keep are listed, not those to drop: a folder may hold anything, and an export may be published.
LEGAL = _in_any_case(
    *("*licence*", "*license*", "*notice*", "copying*", "copyright*", "patents*", "authors*", "citation*"),
    *("*policy*.md", "*policy*.txt", "*policy*.pdf", "*terms*.md", "*terms*.txt", "*terms*.pdf"),
)
PROCESSORS = ["*processor_config.json", "feature_extractor_config.json"]
# The vocabulary in the formats of other tools, such as llama.cpp's converter. Added tokens are not in these.
VOCABULARY = ["*.model", "*.spm", "*.tiktoken", "vocab.*", "merges.txt", "bpe.codes", "dict.txt", "normalizer.json"]
# These hold special tokens or a template, and a loader that finds one may prefer it to what the run changed.
SPECIAL_TOKENS = ["special_tokens_map.json", "added_tokens.json"]
TEMPLATES = ["chat_template.json", "chat_template*.jinja", "additional_chat_templates/*.jinja"]
WHOLE_TOKENIZERS = ["tekken.json", "tokenizer.model.v*"]
KEPT = [*LEGAL, *PROCESSORS, *VOCABULARY, *SPECIAL_TOKENS, *TEMPLATES, *WHOLE_TOKENIZERS]
# What describes the old weights, is written anew, or is code. Other files that are left behind are named in the log.
OUTDATED = [
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.onnx*", "*.gguf"),
    *("*.tflite", "*.mlmodel", "*.index.json", "params.json", "*.py", "*.pyc", "README*", "training.yaml"),
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
]
FOLDERS = ["additional_chat_templates", *_in_any_case("licences", "licenses")]  # others hold other formats


def copy_base_files(source: ModelSource, folder: Path) -> None:
    """Copies what still applies into an export, which already has its config and tokenizer. Nothing is replaced."""
    base, before = source.folder, source.load(transformers.AutoTokenizer, "tokenizer")
    same_tokens = _tokens(source.tokenizer) == _tokens(before)
    same_template = source.tokenizer.chat_template == before.chat_template
    patterns = [*LEGAL, *VOCABULARY, *PROCESSORS]
    if same_tokens:
        patterns += SPECIAL_TOKENS
    if same_template:
        patterns += TEMPLATES
    if same_tokens and same_template:
        patterns += WHOLE_TOKENIZERS
    names = _files(base)
    wanted = [name for name in names if _matches(name, patterns) and not _matches(name, OUTDATED)]
    copied = [name for name in wanted if not (folder / name).exists()]
    for name in copied:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(base / name, folder / name)  # the content, since the hub's cache holds links
    # A base's tokenizer_config.json may overrule these files, but they overrule the one that transformers now writes.
    if (special := [name for name in copied if name in SPECIAL_TOKENS]) and not _loads_alike(folder, before):
        for name in special:
            (folder / name).unlink()
    if unknown := [name for name in names if not _matches(name, [*KEPT, *OUTDATED])]:
        listed = ", ".join(unknown[:8]) + (f" and {len(unknown) - 8} more" if len(unknown) > 8 else "")
        logger.info(f"The export leaves out these files of {source.path}: {listed}")
    for file in folder.glob("*config.json"):
        _forget_code(file)
    if kwargs := source.tokenizer_changes.image_kwargs:
        _set_image_kwargs(folder, kwargs)


def _set_image_kwargs(folder: Path, kwargs: dict[str, Any]) -> None:
    """Has the exported processor cut images as the run did. Its settings lie in one of two files."""
    for file in folder.glob("*processor_config.json"):
        config = json.loads(file.read_bytes())
        settings = config if file.name == "preprocessor_config.json" else config.get("image_processor")
        if isinstance(settings, dict):
            settings.update(kwargs)
            file.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _tokens(tokenizer: Any) -> tuple[int, dict[str, int], dict[str, Any]]:
    return len(tokenizer), tokenizer.get_added_vocab(), tokenizer.special_tokens_map


def _loads_alike(folder: Path, tokenizer: Any) -> bool:
    try:
        return _tokens(type(tokenizer).from_pretrained(folder)) == _tokens(tokenizer)
    except (ValueError, TypeError, AttributeError):  # a file that the base's tokenizer never read may hold anything
        return False


def _files(base: Path) -> list[str]:
    folders = [base, *(inner for inner in base.iterdir() if inner.is_dir() and _matches(inner.name, FOLDERS))]
    files = (file for folder in folders for file in folder.iterdir() if file.is_file())
    return sorted(file.relative_to(base).as_posix() for file in files if not file.name.startswith("."))


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _forget_code(file: Path) -> None:
    """Removes the keys that name the starting model's code. Training did not run it, and the export lacks it."""
    try:
        config = json.loads(file.read_bytes())
    except ValueError:
        return
    if isinstance(config, dict) and (keys := config.keys() & {"auto_map", "custom_pipelines"}):
        kept = {key: value for key, value in config.items() if key not in keys}
        file.write_text(json.dumps(kept, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
