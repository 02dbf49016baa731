"""Names and revisions on the Hugging Face hub, which models and data sets have in common."""

import logging
import re
from typing import Literal

from alignlib.core.errors import first_line

logger = logging.getLogger(__name__)

RepoType = Literal["model", "dataset"]


def is_commit(revision: str | None) -> bool:
    """Whether a revision is a whole commit hash, which unlike a branch or a tag cannot move."""
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision or ""))


def commit_of(name: str, revision: str | None, repo_type: RepoType) -> str:
    """The commit that a revision stands for now, or if the hub does not say, for which it stood when it was cached.

    A commit needs no request. It raises `ConnectionError` if the hub is out of reach, and `OSError` if it refuses.
    """
    if revision and is_commit(revision):
        return revision
    from huggingface_hub import HfApi, errors

    def resolved(from_cache: bool) -> str:
        return (
            HfApi().resolve_revision(name, repo_type=repo_type, revision=revision, local_files_only=from_cache).resolved
        )

    try:
        return resolved(from_cache=False)
    except errors.RevisionResolutionError as error:
        raise ConnectionError(f"the hub is out of reach, and {revision or 'main'} is not in the cache") from error
    except errors.RevisionNotFoundError as error:
        raise OSError(f"it has no revision {revision or 'main'}") from error
    except Exception as error:  # such as a private repository whose token has expired, or a proxy that is down
        try:
            commit = resolved(from_cache=True)
        except (errors.RevisionResolutionError, ValueError):
            raise OSError(first_line(error)) from error
        logger.warning(f"The hub did not answer for {name} ({first_line(error)}), so its cached commit is used.")
        return commit
