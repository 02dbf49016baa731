"""Pushing an export to a repository on the hub. The token is `huggingface_hub`'s own, and is never saved or shown."""

import logging
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignlib.config.settings import ExportSettings
from alignlib.core.errors import Problem, RunError, first_line
from alignlib.core.secrets import redacted
from alignlib.store.local_paths import without_local_paths

logger = logging.getLogger(__name__)

# The files that transformers or peft would load. One left from an earlier push would be mixed into the new model.
_LOADED = re.compile(
    r"(model|pytorch_model|adapter_model)[^/]*\.(safetensors|bin)(\.index\.json)?"
    r"|(adapter_|generation_|tokenizer_|processor_|preprocessor_|video_preprocessor_)?config\.json"
    r"|(tokenizer|vocab|merges|chat_template|added_tokens|special_tokens_map|tekken|spiece)\.(json|txt|jinja|model)"
    r"|additional_chat_templates/.*|training\.yaml"
)
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."


class _Refused(Exception):
    """Why the repository cannot take the model, and what to do about it."""


@dataclass(frozen=True)
class Destination:
    """A repository to push to, as the config or `alignlib export` names it."""

    name: str
    public: bool
    keys: tuple[str, str] = ("export.hub", "export.public=true")  # how the user gives those two, for messages

    @classmethod
    def of(cls, settings: ExportSettings) -> "Destination":
        assert settings.hub
        return cls(settings.hub, settings.public)

    def check(self) -> None:
        """Refuses a repository that a push would fail on, or that has the other visibility. It changes nothing."""
        try:
            with _as_refusal():
                api = _client()
                existing = self._existing(api)
                if not (existing and self._is_writable(api)):
                    self._check_account(api)
        except _Refused as refusal:
            raise Problem(self.keys[0], f"{self.keys[0]}: cannot push to {self.name}. {refusal}") from None

    def push(self, folder: Path) -> tuple[str, str]:
        """Pushes an export in one commit, so a failure leaves the repository's files as they were.

        Returns the repository's address and the commit.
        """
        try:
            with _as_refusal():
                api = _client()
                if not (existing := self._existing(api)):
                    api.create_repo(self.name, private=not self.public, exist_ok=True)
                    existing = self._existing(api)  # someone else may have made it first
                if not existing:
                    raise _Refused("The hub does not show the new repository.")
                operations = _operations(folder, [file.rfilename for file in existing.siblings or ()])
                commit = api.create_commit(
                    self.name,
                    operations,
                    commit_message="Add a model trained with alignlib",
                    parent_commit=existing.sha,
                )
                return f"{api.endpoint}/{self.name}", commit.oid
        except _Refused as refusal:
            again = f"alignlib export {shlex.quote(str(folder))} --hub {self.name}{' --public' if self.public else ''}"
            raise RunError(
                f"The push to {self.name} failed. {refusal}\nThe model is still in {folder}. To push it: {again}"
            ) from None

    def _existing(self, api: Any) -> Any:
        """The hub's record of the repository, or None if the token sees none.

        Its visibility is never changed: to make it public would also publish its history.
        """
        from huggingface_hub.errors import HfHubHTTPError

        try:
            found = api.model_info(self.name)
        except HfHubHTTPError as error:
            if error.response.status_code in (401, 404):
                return None
            raise
        if not (found.private or self.public):
            raise _Refused(f"It exists and is public. To publish the model add {self.keys[1]}, or choose another name.")
        if found.private and self.public:
            raise _Refused(f"It exists and is private. Make it public in its settings, or leave out {self.keys[1]}.")
        return found

    def _is_writable(self, api: Any) -> bool:
        """Asks about an existing repository. False means that the server cannot say, as a mirror may not."""
        from huggingface_hub.errors import HfHubHTTPError

        try:
            api.auth_check(self.name, write=True)
        except HfHubHTTPError as error:
            if error.response.status_code in (401, 403):
                raise _Refused(f"The token may not write to it. {_LOG_IN}") from None
            return False
        return True

    def _check_account(self, api: Any) -> None:
        """Refuses a token that may not make a repository under the name's owner."""
        from huggingface_hub.errors import HfHubHTTPError

        try:
            account = api.whoami()
        except HfHubHTTPError as error:
            if error.response.status_code == 429:  # its limit is strict, and a sweep's jobs each ask
                logger.warning(f"The hub is limiting requests, so the right to make {self.name} was not checked.")
                return
            if error.response.status_code == 401:
                raise _Refused(f"The hub does not accept the token. {_LOG_IN}") from None
            raise
        owner = self.name.partition("/")[0].lower()
        owners = [account["name"], *(org["name"] for org in account.get("orgs", ()) if org.get("roleInOrg") != "read")]
        if owner not in map(str.lower, owners):
            raise _Refused(f"The token's account may make repositories only under {', '.join(owners)}.")
        token = account.get("auth", {}).get("accessToken", {})
        scopes = token.get("fineGrained", {}).get("scoped", ())
        granted = {str(each["entity"].get("name")).lower() for each in scopes if "repo.write" in each["permissions"]}
        if token.get("role") == "read" or ("fineGrained" in token and owner not in granted):
            raise _Refused(f"The token may not write there. {_LOG_IN}")


def _client() -> Any:
    import huggingface_hub

    if huggingface_hub.is_offline_mode():
        raise _Refused("The hub is turned off. Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE.")
    if not huggingface_hub.get_token():
        raise _Refused(f"There is no token. {_LOG_IN}")
    return huggingface_hub.HfApi(token=True)


def _operations(folder: Path, present: list[str]) -> list[Any]:
    """Adds each file of the export, and deletes those of an earlier model that are `present` and not replaced."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    names = [file.relative_to(folder).as_posix() for file in sorted(folder.rglob("*")) if file.is_file()]
    names = [name for name in names if not any(part.startswith(".") for part in name.split("/"))]
    if not any(name.endswith(".safetensors") for name in names):
        raise _Refused(f"{folder} holds no weights.")
    rewritten = without_local_paths(folder, names)
    added = [CommitOperationAdd(name, rewritten.get(name, folder / name)) for name in names]
    return added + [CommitOperationDelete(name) for name in present if _LOADED.fullmatch(name) and name not in names]


@contextmanager
def _as_refusal() -> Iterator[None]:
    """Turns any failure into a message that has no token, as a server may echo it. So the cause is not chained."""
    try:
        yield
    except _Refused:
        raise
    except Exception as error:  # the hub's client, its HTTP library and its storage each have types of their own
        from huggingface_hub import get_token

        causes = [each for each in (error, error.__cause__) if each]
        parts = [*map(first_line, causes), *(getattr(each, "server_message", None) or "" for each in causes)]
        text = " ".join(f"{part.rstrip('.:')}." for part in dict.fromkeys(filter(None, parts)))
        raise _Refused(redacted(text, also=[get_token() or ""])) from None
