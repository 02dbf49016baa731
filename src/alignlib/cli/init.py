"""`alignlib init`: starts a repository of experiments, with examples and a JSON Schema for editors."""

import argparse
import json
import os
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

from alignlib.config.compose.experiment import PACKAGE
from alignlib.config.compose.request import Request
from alignlib.config.json_schema import json_schema
from alignlib.core import storage
from alignlib.core.errors import UserError
from alignlib.core.registry import load_listed
from alignlib.reporting.terminal import printable

STARTER = Path(__file__).with_name("starter")
SCHEMA = "alignlib.schema.json"
TITLE = "An alignlib experiment"  # the schema's, by which it is known to be ours


def init(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="alignlib init", description="Start a repository of experiments.")
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="by default the working folder")
    parser.add_argument("--schema", action="store_true", help=f"only write {SCHEMA} again, as after a new plugin")
    options = parser.parse_args(arguments)
    folder = options.folder
    try:
        if options.schema:
            written = []
            _write_schema(folder, sorted(folder.glob("*.yaml")))
        else:
            written = _start(folder)
    except OSError as error:
        raise UserError(
            f"{folder} cannot be written to ({error.strerror}), and is as it was. Make room, or choose another folder."
        ) from error
    print(printable("\n".join(f"Wrote {folder / name}" for name in (*written, Path(SCHEMA)))))
    if not options.schema:
        files = " ".join(shlex.quote(str(folder / name)) for name in ("experiment.yaml", "stages.yaml", "sweep.yaml"))
        print(printable(f"\nNext: alignlib check {files}"))


def _start(folder: Path) -> list[Path]:
    """Writes every file or none, overwriting nothing. Returns their paths inside `folder`, less the schema's."""
    contents = _starter_files()
    # The schema comes last. Without it, a file that is just as we would write it is from an `init` that was killed.
    taken = [name for name, content in contents.items() if not _is_free(folder / name, content)]
    if os.path.lexists(folder / SCHEMA):
        taken = [name for name in (*contents, Path(SCHEMA)) if os.path.lexists(folder / name)]
    if taken:
        listed = ", ".join(str(folder / name) for name in taken)
        raise UserError(f"{listed} would be overwritten. Choose another folder, or add --schema.")
    if not os.path.lexists(folder / ".gitignore"):
        contents[Path(".gitignore")] = b"runs/\n__pycache__/\n"
    with ExitStack() as folders, ExitStack() as undo:
        for name, content in contents.items():
            if not (file := folder / name).exists():
                folders.enter_context(storage.made_parents(file))
                with storage.atomic_file(file, new=True) as unfinished:
                    unfinished.write_bytes(content)
                undo.callback(file.unlink)
        _write_schema(folder, [folder / "base.yaml"])
        undo.pop_all()
    return list(contents)


def _starter_files() -> dict[Path, bytes]:
    """The example files and the demo data, by their paths in a repository."""
    found = (file for file in sorted(STARTER.rglob("*")) if file.is_file() and file.suffix != ".pyc")
    sources = {file.relative_to(STARTER): file for file in found}
    sources |= {Path("data", file.name): file for file in sorted((PACKAGE / "data/demo").glob("*.jsonl"))}
    return {name: source.read_bytes() for name, source in sources.items()}


def _is_free(file: Path, content: bytes) -> bool:
    return not os.path.lexists(file) or (file.is_file() and file.read_bytes() == content)


def _write_schema(folder: Path, experiments: list[Path]) -> None:
    file = folder / SCHEMA
    if os.path.lexists(file) and (text := file.read_bytes()) and TITLE.encode() not in text:
        raise UserError(f"{file} is not a schema that alignlib wrote. Move it away.")
    writes_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # a failure must leave no __pycache__
    try:
        for experiment in experiments:  # the schema includes the keys of their plugins
            load_listed(Request.parse([str(experiment)]).experiment().values.get("plugins"))
    finally:
        sys.dont_write_bytecode = writes_bytecode
    storage.replace_text(file, json.dumps(json_schema(Request.parse([], folder)), indent=1) + "\n")
