"""The models that a finished run holds, such as `model/`, and whether they are still as they were written."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from alignlib.core import storage

RESULTS = [name + end for name in ("model", "adapter", "critic", "critic-adapter") for end in ("", "-ema")]
UNFINISHED = ".export"  # all results are written here before any earlier one is set aside
FOR_PEOPLE = ("README.md", "training.yaml")  # nothing loads these, and users edit or remove them before they publish

Hashes = dict[str, str]  # by a file's path in the run folder, as `results` of run.json has them


@dataclass(frozen=True)
class Exports:
    """The result folders in the run folder `path`."""

    path: Path

    def present(self) -> list[Path]:
        return [self.path / name for name in RESULTS if os.path.lexists(self.path / name)]

    def hashes(self) -> Hashes:
        files = (file for result in self.present() for file in sorted(result.rglob("*")) if file.is_file())
        return {str(file.relative_to(self.path)): storage.sha256(file) for file in files if file.name not in FOR_PEOPLE}

    def set_aside(self) -> None:
        """Moves the results to `earlier/`, so that a run which was extended keeps its first ones."""
        if results := self.present():
            earlier = storage.unused(self.path / "earlier" / "results")
            earlier.mkdir(parents=True)
            for result in results:
                result.rename(earlier / result.name)

    def damage(self, written: Hashes | None, only: str | None = None) -> str | None:
        """What is wrong with the results, or with the one that `only` names, if anything.

        `written` is None for a run of the first release, which kept no hashes.
        """
        if not (self.path / "model").is_dir():
            return f"{self.path / 'model'} is missing"
        for name in written or self._expected():
            file = self.path / name
            if only not in (None, Path(name).parts[0]):
                continue
            if not file.is_file():
                return f"{file} is missing"
            # Users edit JSON, such as generation_config.json, so it only has to be readable.
            if not _is_readable(file) or (written and file.suffix != ".json" and storage.sha256(file) != written[name]):
                return f"{file} is not as it was written"
        return None

    def _expected(self) -> Iterator[str]:
        """The files that a run must have when it has no list of them, and the others that it does have."""
        yield from ("model/config.json", "model/tokenizer_config.json")
        index = self.path / "model/model.safetensors.index.json"
        if index.is_file() and _is_readable(index):
            yield from {f"model/{name}" for name in json.loads(index.read_bytes()).get("weight_map", {}).values()}
        elif not index.is_file():
            yield "model/model.safetensors"
        for result in self.present():
            for pattern in ("*config.json", "tokenizer.json", "*.safetensors"):
                yield from (f"{result.name}/{file.name}" for file in sorted(result.glob(pattern)))


def _is_readable(file: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        if file.suffix == ".json":
            return isinstance(json.loads(file.read_bytes()), dict)
        if file.suffix == ".safetensors":
            with safe_open(file, "np"):  # it compares the header with the file's length
                pass
    except (ValueError, SafetensorError):
        return False
    return True
