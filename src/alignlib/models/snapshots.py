"""A hub model's files at one commit, as a folder in Hugging Face's cache.

Of the processes that share a cache, one downloads while the others wait. A folder that is complete costs no request.
"""

import glob
import json
import logging
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import CachedRepoTreeNotFoundError, HfHubHTTPError

from alignlib.core.errors import first_line
from alignlib.core.storage import one_at_a_time
from alignlib.models.settings import ADAPTER_FILE

logger = logging.getLogger(__name__)

# All but the weights, the code, and the subfolders in which repositories keep other formats.
_SMALL_FILES = re.compile(
    r"[^/]*\.(json|txt|md|model|jinja|tiktoken|spm|bpe|codes|vocab)|tokenizer[^/]*"
    r"|(?i:[^/]*(licen[cs]e|notice)[^/]*|licen[cs]es/[^/]*|(copying|copyright|patents|authors|citation)[^/]*"
    r"|[^/]*(policy|terms)[^/]*\.pdf)"
    r"|additional_chat_templates/[^/]*\.jinja"
)
# transformers would load without one of these, and give other tokens or stops.
_NEEDED = re.compile(r"(generation_|tokenizer_)?config\.json|tokenizer\.json|.*\.jinja")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_listed_as_main: dict[tuple[str, str], list[str]] = {}  # by name and commit; the cache has no place for these lists


def with_small_files(name: str, commit: str) -> Path:
    """The folder, with the config, the tokenizer and the other small files. A failed download raises `OSError`."""
    folder = _folder(name, commit)
    try:
        _download(name, commit, lambda listed: list(filter(_SMALL_FILES.fullmatch, listed)))
    except OSError as error:
        # Another program may have filled the cache, with only the files that it reads.
        needed = filter(_NEEDED.fullmatch, _listing(name, commit) or ["config.json"])
        if not all((folder / file).exists() for file in needed):
            raise
        if not huggingface_hub.is_offline_mode():
            logger.warning(f"{name} is used as it is in the cache, since a download failed ({first_line(error)}).")
    return folder


def with_weights(name: str, commit: str) -> Path:
    """The folder, also with the weights in the one format that transformers would choose."""
    folder = with_small_files(name, commit)
    if _listing(name, commit) is not None:  # otherwise the hub is out of reach, and the cache is all that there is
        _download(name, commit, partial(_weight_files, folder))
    return folder


def _weight_files(folder: Path, listed: list[str]) -> list[str]:
    own_name = json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
    files = [file for file in (own_name, *_WEIGHTS) if file in listed][:1]
    if files and files[0].endswith(".index.json"):
        files += sorted(set(json.loads((folder / files[0]).read_bytes())["weight_map"].values()))
    return [file for file in (*files, ADAPTER_FILE) if file in listed]


def _download(name: str, commit: str, choose: Callable[[list[str]], list[str]]) -> None:
    """Downloads what the cache lacks of the files that `choose` picks from the commit's list."""
    folder = _folder(name, commit)

    def missing() -> list[str]:
        listed = _listing(name, commit)
        if listed is None:
            return ["config.json"]  # any download also caches the list
        return [file for file in choose(listed) if not (folder / file).exists()]

    def fetch() -> None:
        files = missing()
        if (name, commit) in _listed_as_main:
            with ThreadPoolExecutor(8) as threads:
                list(threads.map(partial(huggingface_hub.hf_hub_download, name, revision=commit), files))
        elif files:
            huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=list(map(glob.escape, files)))

    if not missing():
        return
    try:
        with one_at_a_time(folder.parents[2] / ".locks" / folder.parents[1].name / commit, "HF_HUB_CACHE"):
            try:
                fetch()
            except OSError:
                if not _list_as_main(name, commit):
                    raise
            if _listing(name, commit) is None and not _list_as_main(name, commit):
                raise ConnectionError("the hub did not list its files")
            fetch()
    except Exception as error:  # the hub's client, its HTTP library and its storage each have types of their own
        raise OSError(first_line(error)) from error


def _list_as_main(name: str, commit: str) -> bool:
    """Whether `main` gave the list that is lacking. A mirror may serve a commit's files, and list only its branch."""
    if _listing(name, commit) is not None or huggingface_hub.is_offline_mode():
        return False
    with suppress(HfHubHTTPError):
        main = huggingface_hub.HfApi().model_info(name)
        if main.sha == commit and main.siblings:
            _listed_as_main[name, commit] = [file.rfilename for file in main.siblings]
    return (name, commit) in _listed_as_main


def _listing(name: str, commit: str) -> list[str] | None:
    """The files of a commit, if their list is known."""
    with suppress(CachedRepoTreeNotFoundError):
        return [file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=commit)]
    return _listed_as_main.get((name, commit))


def _folder(name: str, commit: str) -> Path:
    cache = Path(huggingface_hub.constants.HF_HUB_CACHE).expanduser()
    return cache / f"models--{name.replace('/', '--')}" / "snapshots" / commit
