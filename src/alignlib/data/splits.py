"""Choosing a split's files, sheets or keys by the words in their names. docs/files.md states the rule."""

import re
from collections.abc import Iterable, Sequence

from alignlib.data.prefixes import shared_start

TRAIN = "train"
# For each split, the words that stand for it. Every split but the first is held out from training.
# A leading k is what remains of a name such as gsm8ktest.
_ENDING = r"(?:s|sets?|data|datasets?|files?|split|cases?)?"
SPELLINGS = {
    TRAIN: re.compile(rf"k?train(?:ing|val|valid|dev|test)?{_ENDING}"),
    "test": re.compile(rf"(?:train|dev|my|unit|k)?test(?:ing)?{_ENDING}|(?:held|hold)out{_ENDING}"),
    "validation": re.compile(rf"(?:train)?val(?:id|idation)?{_ENDING}"),
    "dev": re.compile(rf"(?:train)?dev{_ENDING}"),
    "eval": re.compile(rf"eval(?:uation)?{_ENDING}"),
}
_DENIED = re.compile(r"(.*)=(?:false|0|no)", re.IGNORECASE)  # a partition such as is_test=false


class Splits:
    """Some relative paths, and the splits that each names."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        paths = [name.split("/") for name in names]
        # The folders that hold every path say nothing if the names inside them tell training from held-out rows.
        shared = shared_start([min(paths)[:-1], max(paths)[:-1]])
        if _is_both(set().union(*(_named_in(part) for path in paths for part in path[shared:]))):
            paths = [[part for part in path[:shared] if not _named_in(part)] + path[shared:] for path in paths]
        self._words = {name: _path_words(path) for name, path in zip(names, paths, strict=True)}
        self._splits = {name: _splits_of(words) for name, words in self._words.items()}

    def named(self) -> list[str]:
        """The splits that any path names."""
        return sorted(set().union(*self._splits.values()))

    def is_held_out(self, name: str) -> bool:
        """Whether a path looks like test data."""
        return bool(self._splits[name] - {TRAIN})

    def names_both(self, name: str) -> bool:
        """Whether a path looks like training data and like test data at once."""
        return _is_both(self._splits[name])

    def names_any(self, name: str) -> bool:
        """Whether a path names a split."""
        return bool(self._splits[name])

    def chosen(self, split: str | None, for_training: bool) -> list[str]:
        """The paths of a split, or none if they cannot be told. Without a split, the paths must not name several."""
        meant = _named_in(split or "")
        may_be_held_out = not for_training or bool(meant - {TRAIN})
        allowed = [name for name in self.names if may_be_held_out or not self.is_held_out(name)]
        if split is None:
            return allowed if len(self.named()) <= 1 else []
        wanted = set(re.findall(r"[^\W_]+", split.lower()))
        if exact := [name for name in allowed if wanted <= self._words[name]]:
            return exact
        is_divided = any(map(self.is_held_out, self.names))
        spelt = [name for name in allowed if self._splits[name] == meant] if len(wanted) == 1 and meant else []
        if split.lower() == TRAIN:
            return spelt if spelt and is_divided else allowed
        return spelt if split.isalpha() else []


def _words(part: str) -> set[str]:
    """The words of one name, in lower case: trainSet_v2 has train, set, trainset, v and v2."""
    if (denied := _DENIED.fullmatch(part)) and (splits := _splits_of(_words(denied[1]))):
        return {"test" if splits == {TRAIN} else TRAIN}
    lower = re.sub(r"(held|hold)[-_ ]out", r"\1out", part.lower())
    humps = re.findall(r"[A-Z]?[a-z]+", part)
    return {*re.findall(r"[^\W_]+", lower), *re.findall(r"[a-z]+", lower), *map(str.lower, humps)}


def _splits_of(words: Iterable[str]) -> set[str]:
    return {split for word in words for split, spelling in SPELLINGS.items() if spelling.fullmatch(word)}


def _named_in(part: str) -> set[str]:
    return _splits_of(_words(part))


def _is_both(splits: set[str]) -> bool:
    return TRAIN in splits and len(splits) > 1


def _path_words(parts: list[str]) -> set[str]:
    """The words of a path. A folder such as train_test_split/ has none if a name below it is more precise."""
    words: set[str] = set()
    for part in reversed(parts):
        if not (_splits_of(words) and _is_both(_named_in(part))):
            words |= _words(part)
    return words
