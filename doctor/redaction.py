"""Takes secrets out of text, so that a report can be pasted in public."""

import os
import re
from collections.abc import Iterator
from urllib.parse import unquote

_HIDDEN = "***"
_SECRET_NAME = re.compile(r"(KEY|KEY_ID|SECRET|TOKEN|PASSWORD)$")
# These match a password in a URL's address or query, and the parts of a signed link.
_IN_URL = re.compile(r"(?<=://)[^/:@\s]*:(\S+)(?=@)")
_IN_QUERY = re.compile(r"(?i)(?:password|signature|credential|token)=([^&\s'\"]+)")
# Keys that come from a file or a role are not in the environment, but have a known form.
_KEY = re.compile(r"\b(?:AKIA|ASIA|hf_)[A-Za-z0-9]{12,}")
# A shorter value would match parts of ordinary words.
_SHORTEST_SECRET = 4


def redact(text: str) -> str:
    """Replace every password, key and signature in the text with stars."""
    secrets = {*_in_environment(), *_in_urls(text), *_KEY.findall(text)}
    for secret in sorted(secrets | set(map(unquote, secrets)), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, _HIDDEN)
    return _IN_URL.sub(_HIDDEN, text)


def _in_environment() -> Iterator[str]:
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name):
            yield value.strip()
        else:
            yield from _in_urls(value)


def _in_urls(text: str) -> list[str]:
    return _IN_URL.findall(text) + _IN_QUERY.findall(text)
