"""A binding is what the workers of a pool agree on: model, guardrails, defaults and adapters.

Pools, batches and recipes store it as a key, so its format never changes without a migration. It
is a JSON list of model, revision and policy. A speedup and an object of extras follow, if any.
"""

import hashlib
import json
from collections.abc import Collection
from typing import Any

from .card import ModelCard

_FOLDER = "folder:"
_ADAPTER, _NEGATIVE = "adapter ", "negative prompt"
_DIGITS = 16
# Stored pools, batches and saved states know these weights of `demo` by their name alone.
_DEMO_OF_RELEASE_2 = "demo", "d25b8b6c6b8a7862"


def identity_of(card: ModelCard) -> str:
    """A model's fingerprint, or the name of one that has none."""
    if card.fingerprint is None or (card.name, card.fingerprint) == _DEMO_OF_RELEASE_2:
        return card.name
    return card.fingerprint


def binding_of(card: ModelCard) -> str:
    identity = identity_of(card)
    model = identity if identity == card.name else _FOLDER + identity
    policy = "required" if card.guardrails_required else "on" if card.guardrails else "off"
    speedup = [] if card.speedup == "none" else [card.speedup]
    extras = {_ADAPTER + each.name: each.sha256[:_DIGITS] for each in card.adapters}
    if card.negative_prompt:
        extras[_NEGATIVE] = hashlib.sha256(card.negative_prompt.encode()).hexdigest()[:_DIGITS]
    return _join([model, card.revision, policy, *speedup], extras)


def pin_to(binding: str, adapters: Collection[str] = (), earlier: str | None = None) -> str:
    """A batch's pin, which is the binding with only the adapters that the batch uses.

    Those that are in an `earlier` pin stay as they were.
    """
    parts, extras = _split(binding)
    used = {_ADAPTER + name for name in adapters} | {_NEGATIVE}
    kept = {name: digest for name, digest in extras.items() if name in used}
    if earlier:
        parts, pinned = _split(earlier)
        kept |= pinned
    return _join(parts, kept)


def satisfies(binding: str, pin: str) -> bool:
    """Whether a pool makes the clips that a batch is pinned to. It may have more adapters."""
    return pin_to(binding) == pin_to(pin) and _split(pin)[1].items() <= _split(binding)[1].items()


def describe_binding(binding: str, name: str | None = None) -> str:
    """The binding in words. `name` supplies a folder's path, which the key leaves out."""
    (model, revision, policy, *speedup), extras = _split(binding)
    if model.startswith(_FOLDER):
        model = f"{name or 'a folder'} (contents {model.removeprefix(_FOLDER)})"
    policy += f" and speedup {speedup[0]} by default" if speedup else ""
    policy += "".join(f" and {extra} (contents {digest})" for extra, digest in extras.items())
    return f"{model}{f' at revision {revision}' if revision else ''} with guardrails {policy}"


def _join(parts: list[Any], extras: dict[str, str]) -> str:
    return json.dumps([*parts, extras] if extras else parts, sort_keys=True)


def _split(binding: str) -> tuple[list[Any], dict[str, str]]:
    parts = json.loads(binding)
    return (parts[:-1], parts[-1]) if isinstance(parts[-1], dict) else (parts, {})
