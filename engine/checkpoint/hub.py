"""Downloads from Hugging Face."""

import re
from pathlib import Path

from ...spec.errors import CannotServe
from .files import is_folder


def is_on_hub(name: str) -> bool:
    """Return whether the name has the form of a hub id, and is not a local folder."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not is_folder(name)


def download(repository: str, revision: str | None, files: list[str], offline_fix: str) -> Path:
    """Download the files that match these patterns, and return their folder in the cache.

    `offline_fix` is the command that fills the cache of a node with no network.
    """
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=files))
    # The hub client raises its HTTP library's errors as well as its own.
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise CannotServe(
            f"Could not download {repository} at revision {revision or 'main'}. Check the name and "
            f"the network; a gated model needs its licence accepted and HF_TOKEN set. For a node "
            f"with no network, fill its cache with `{offline_fix}`. ({cause})"
        ) from error
