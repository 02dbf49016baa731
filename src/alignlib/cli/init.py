"""`alignlib init`: starts a repository of experiments, with examples and a JSON Schema for editors."""

import argparse
import json
import shlex
import shutil
from pathlib import Path

from alignlib.config.compose.experiment import PACKAGE
from alignlib.config.compose.request import Request
from alignlib.config.json_schema import json_schema
from alignlib.core.errors import UserError
from alignlib.core.registry import load_listed
from alignlib.reporting.terminal import printable

STARTER = Path(__file__).with_name("starter")
SCHEMA = "alignlib.schema.json"


def init(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="alignlib init", description="Start a repository of experiments.")
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="by default the working folder")
    parser.add_argument("--schema", action="store_true", help=f"only write {SCHEMA} again, as after a new plugin")
    options = parser.parse_args(arguments)
    folder = options.folder
    try:
        if options.schema:
            written, experiments = [], sorted(folder.glob("*.yaml"))
        else:
            written, experiments = _copy_starter(folder), [folder / "base.yaml"]
        for file in experiments:  # the schema includes the keys of their plugins
            load_listed(Request.parse([str(file)]).experiment().values.get("plugins"))
        schema = json_schema(Request.parse([], folder))
        (folder / SCHEMA).write_text(json.dumps(schema, indent=1) + "\n", encoding="utf-8")
    except OSError as error:
        raise UserError(f"{error.filename} cannot be written ({error.strerror}). Choose another folder.") from error
    print(printable("\n".join(f"Wrote {folder / name}" for name in (*written, Path(SCHEMA)))))
    if not options.schema:
        files = " ".join(shlex.quote(str(folder / name)) for name in ("experiment.yaml", "stages.yaml", "sweep.yaml"))
        print(printable(f"\nNext: alignlib check {files}"))


def _copy_starter(folder: Path) -> list[Path]:
    """Copies the example files and the demo data, overwriting nothing. Returns their paths inside `folder`."""
    found = (file for file in sorted(STARTER.rglob("*")) if file.is_file() and file.suffix != ".pyc")
    sources = {file.relative_to(STARTER): file for file in found}
    sources |= {Path("data", file.name): file for file in sorted((PACKAGE / "data/demo").glob("*.jsonl"))}
    if taken := [str(folder / name) for name in (*sources, Path(SCHEMA)) if (folder / name).exists()]:
        raise UserError(f"{', '.join(taken)} would be overwritten. Choose another folder, or add --schema.")
    for name, source in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)
    if (folder / ".gitignore").exists():
        return list(sources)
    (folder / ".gitignore").write_text("runs/\n__pycache__/\n")
    return [*sources, Path(".gitignore")]
