"""Keeping tokens and keys out of run folders, which people share, and off the terminal."""

import mmap
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_plus

from alignlib.core import urls
from alignlib.core.errors import Problem
from alignlib.core.trees import Tree, flatten

PIECE = 8  # so many characters of a secret are masked wherever they stand, as a server may echo only a part
SHORTEST = 4  # masking a shorter value would only garble the text
SHORTEST_REFUSED = 12  # a shorter value may be in a setting by chance

_NAME = re.compile(r"(^|_)(token|(api)?key|secret|password)$", re.I)
# KEY alone says little: it also ends the names of cache keys and sort keys.
_PLAIN_KEY = re.compile(r"(?<!API_)(?<!ACCESS_)(?<!SECRET_)(?<!PRIVATE_)(?<!AUTH_)(?<![A-Z])KEY$", re.I)
_HARMLESS_NAME = re.compile(r"(CACHE|SORT|PARTITION|PRIMARY|PUBLIC|PROJECT|GPG)_KEY$", re.I)
_RANDOM = re.compile(r"[A-Za-z]\d+[A-Za-z]+\d")  # letters and digits in turn, unlike a name with a date
_SPECIAL_TOKEN = re.compile(r"<\S*>|\[\S*]")
# Hugging Face and OpenAI keys, a URL with a key inside a longer text, and a URL with a password before the host.
_KNOWN_SHAPES = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|sk-[\w-]{30,})|://\S*[?&](api[_-]?key|key|(access_)?token|password)=[^&]"
    r"|://[^/\s]+:[^/\s]+@",
    re.I,
)

declared: set[str] = set()  # environment variables that the settings name as holding a secret
_queries: set[str] = set()  # those of the URLs in the settings
_public: set[str] = set()  # values of the environment that accepted settings hold, and that are saved anyway


def leaks(tree: Tree) -> Iterator[str]:
    """Yields an error message for each setting whose value looks like a secret, or holds one from the environment.

    A URL's query is no leak, as it is not saved. From now on it is masked.
    """
    _queries.update(map(urls.query_of, urls.with_queries(tree).values()))
    variables = _in_environment()
    for key, value in flatten(urls.without_queries(tree)).items():
        held = [name for name, secret in variables.items() if secret in str(value)]
        refused = [name for name in held if _is_surely_secret(name, variables[name])]
        _public.update(variables[name] for name in held if name not in refused)
        named = _NAME.search(key.rpartition(".")[2]) and re.fullmatch(r"(?=.*\d)[\w+=-]{16,}", str(value))
        if named or refused or _KNOWN_SHAPES.search(str(value)):
            source = f" (the value of {refused[0]})" if refused else ""
            yield (
                f"{key} holds a token or a key{source}, and settings are saved with the run. Keep it in an environment "
                "variable, and name that in reward.token_variable or read it in your own code."
            )


def redacted(text: str, also: Iterable[str] = ()) -> str:
    """The text with asterisks in place of each secret and of the texts `also`, and with no URL's query.

    Call it before cutting a text short.
    """
    content = bytearray(urls.hidden_in(text).encode(errors="surrogatepass"))
    _mask(content, _pieces([*also]))
    return content.decode(errors="replace")


def redact_file(path: Path) -> None:
    """Replaces the secrets in a file by asterisks. It works in place, since other ranks may still be appending."""
    if (pieces := _pieces([])) and path.stat().st_size:
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
            _mask(content, pieces)


def values_in(query: str) -> list[str]:
    """The values of a URL's query, as they are written and as a server reads them."""
    written = [field.partition("=")[2] or field for field in re.split("[&#]", query)]
    return [*written, *map(unquote_plus, written)]


def _in_environment() -> dict[str, str]:
    """The environment variables that are declared, or whose names say that they may hold a secret."""
    found = {}
    for name, written in os.environ.items():
        value = written.strip()
        if name in declared:
            is_secret = len(value) >= SHORTEST
        elif _NAME.search(name) and not _HARMLESS_NAME.search(name):
            is_secret = len(value) >= PIECE and not (_SPECIAL_TOKEN.fullmatch(value) or os.path.exists(value))
        else:
            is_secret = False
        if is_secret:
            found[name] = value
    return found


def _is_surely_secret(name: str, value: str) -> bool:
    """Whether a setting that holds a variable's value must be refused."""
    if name in declared:
        return len(value) >= PIECE
    return len(value) >= SHORTEST_REFUSED and bool(_RANDOM.search(value) or not _PLAIN_KEY.search(name))


def _pieces(also: list[str]) -> set[bytes]:
    """The byte strings to mask: every `PIECE` characters in a row of each secret, also as a URL would spell it."""
    secrets = [value for value in _in_environment().values() if value not in _public]
    secrets += [value for query in _queries for value in values_in(query) if len(value) >= PIECE]
    secrets += [value for value in also if len(value) >= SHORTEST]
    forms = {*secrets, *(quote(os.fsencode(secret), safe="") for secret in secrets)}
    pieces = {form[at : at + PIECE] for form in forms for at in range(max(1, len(form) - PIECE + 1))}
    fields = {field for query in _queries for field in (f"?{query}", *query.split("&")) if len(field) >= SHORTEST}
    return set(map(os.fsencode, pieces | fields))


def _mask(content: Any, pieces: set[bytes]) -> None:
    """Overwrites the pieces in a bytearray or a mapped file. All are found first, since they overlap."""
    spans = []
    for piece in pieces:
        at = -1
        while (at := content.find(piece, at + 1)) >= 0:
            spans.append((at, len(piece)))
    for at, length in spans:
        content[at : at + length] = b"*" * length


def bearer_token(section: str, variable: str | None) -> str:
    """The token in the environment variable that a section's `token_variable` names. With none it is empty."""
    token = os.environ.get(variable, "").strip() if variable else ""
    if variable and not (token and token.isascii() and token.isprintable()):
        key = f"{section}.token_variable"
        raise Problem(key, f"{key} must name an environment variable that holds the token. Set it.")
    return token
