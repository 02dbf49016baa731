"""Keeping tokens and keys out of run folders, which people share."""

import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

from alignlib.core.trees import Tree, flatten

_NAME = re.compile(r"(^|_)(token|(api)?key|secret|password)$", re.I)
_VALUE = re.compile(r"[^\s/<\[]\S{11,}")  # at least 12 characters, and neither a path nor a special token
# Hugging Face and OpenAI keys, and URLs with a key in the query or a password before the host.
_KNOWN_SHAPES = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|sk-[\w-]{30,})|://.*[?&](api_?key|key|(access_)?token)=[^&]|://[^/\s]+:[^/\s]+@", re.I
)

declared: set[str] = set()  # environment variables that the settings name as holding a secret


def _in_environment() -> list[str]:
    """The values of the environment variables that seem to hold secrets."""
    named = (value for name, value in os.environ.items() if _NAME.search(name) or name in declared)
    return list(filter(_VALUE.fullmatch, named))


def leaks(tree: Tree) -> Iterator[str]:
    """Yields an error message for each setting whose value looks like a secret, or holds one from the environment."""
    secrets = _in_environment()
    for key, value in flatten(tree).items():
        named = _NAME.search(key.rpartition(".")[2]) and re.fullmatch(r"(?=.*\d)[\w+=-]{16,}", str(value))
        if named or _KNOWN_SHAPES.search(str(value)) or any(secret in str(value) for secret in secrets):
            yield (
                f"{key} holds a token or a key, and settings are saved with the run. Keep it in an environment "
                "variable, and name that in reward.token_variable or read it in your own code."
            )


def redacted(text: str) -> str:
    """The text with each secret of the environment replaced by asterisks."""
    for secret in _in_environment():
        text = text.replace(secret, "*" * len(secret))
    return text


def redact_file(path: Path) -> None:
    """Replaces the secrets in a file by asterisks. It works in place, since other ranks may still be appending."""
    if (secrets := _in_environment()) and path.stat().st_size:
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
            for secret in map(os.fsencode, secrets):
                at = 0
                while (at := content.find(secret, at)) >= 0:
                    content[at : (at := at + len(secret))] = b"*" * len(secret)
