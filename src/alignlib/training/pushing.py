"""Pushing a finished run's model to the repository of `export.hub`."""

from alignlib.config.settings import ExportSettings
from alignlib.reporting.terminal import Terminal
from alignlib.store.folder import RunFolder
from alignlib.store.hub import Destination


def push_model(settings: ExportSettings, folder: RunFolder, terminal: Terminal) -> None:
    """Pushes `model/` if the run has finished, unless run.json says that it is there. A new attempt forgets that."""
    facts, destination = folder.facts(), Destination.of(settings)
    if facts.get("status") != "finished":
        return
    if facts.get("pushed", {}).get("repository") == destination.name:
        terminal.say(f"It has already been pushed to {destination.name}")
        return
    terminal.say(f"Pushing it to {destination.name}, {'in public' if destination.public else 'privately'}")
    address, commit = destination.push(folder.path / "model")
    folder.note(pushed={"repository": destination.name, "commit": commit})
    terminal.say(f"The model is at {address}", style="bold")
