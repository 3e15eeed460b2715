"""A binding is what the workers of a pool agree on: model, guardrails, defaults and adapters.

Pools, batches and recipes store it as a key, so its format never changes without a migration. It
is a JSON list of model, revision and policy. A speedup and an object of digests follow, if any.
"""

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from .card import ModelCard
from .speedups import Speedups

_FOLDER = "folder:"
_ADAPTER, _NEGATIVE = "adapter ", "negative prompt"
_DIGITS = 16
# Stored pools, batches and saved states know these weights of `demo` by their name alone.
_DEMO_OF_RELEASE_2 = "demo", "d25b8b6c6b8a7862"


@dataclass(frozen=True)
class Binding:
    """The parts of a stored key."""

    model: str
    """The model's name, or `folder:` and the fingerprint of its contents."""
    revision: str | None
    guardrails: Literal["required", "on", "off"]
    speedup: Speedups = "none"
    digests: dict[str, str] = field(default_factory=dict)
    """The digest of each adapter, and of the default negative prompt."""

    @classmethod
    def from_key(cls, key: str) -> Self:
        model, revision, guardrails, *optional = json.loads(key)
        digests = optional.pop() if optional and isinstance(optional[-1], dict) else {}
        return cls(model, revision, guardrails, optional[0] if optional else "none", digests)

    @property
    def key(self) -> str:
        parts: list[object] = [self.model, self.revision, self.guardrails]
        if self.speedup != "none":
            parts.append(self.speedup)
        if self.digests:
            parts.append(self.digests)
        return json.dumps(parts, sort_keys=True)


def identity_of(card: ModelCard) -> str:
    """Return a model's fingerprint, or the name of one that has none."""
    if card.fingerprint is None or (card.name, card.fingerprint) == _DEMO_OF_RELEASE_2:
        return card.name
    return card.fingerprint


def binding_of(card: ModelCard) -> str:
    """Return the key of the binding that a worker with this card has."""
    identity = identity_of(card)
    model = identity if identity == card.name else _FOLDER + identity
    digests = {_ADAPTER + adapter.name: adapter.sha256[:_DIGITS] for adapter in card.adapters}
    if card.negative_prompt:
        digests[_NEGATIVE] = hashlib.sha256(card.negative_prompt.encode()).hexdigest()[:_DIGITS]
    return Binding(model, card.revision, _guardrail_policy(card), card.speedup, digests).key


def pin_to(binding: str, adapters: Collection[str] = (), earlier: str | None = None) -> str:
    """Return a batch's pin, which is the binding with only the adapters that the batch uses.

    Whatever an `earlier` pin holds stays as it was.
    """
    current = Binding.from_key(binding)
    used = {_ADAPTER + name for name in adapters} | {_NEGATIVE}
    digests = {name: digest for name, digest in current.digests.items() if name in used}
    if not earlier:
        return replace(current, digests=digests).key
    pinned = Binding.from_key(earlier)
    return replace(pinned, digests=digests | pinned.digests).key


def satisfies(binding: str, pin: str) -> bool:
    """Return whether a pool makes the clips of a batch's pin. It may have more adapters."""
    needed, offered = Binding.from_key(pin).digests, Binding.from_key(binding).digests
    return pin_to(binding) == pin_to(pin) and needed.items() <= offered.items()


def describe_binding(key: str, name: str | None = None) -> str:
    """Put a binding into words. `name` supplies a folder's path, which the key leaves out."""
    binding = Binding.from_key(key)
    words = binding.model
    if binding.model.startswith(_FOLDER):
        words = f"{name or 'a folder'} (contents {binding.model.removeprefix(_FOLDER)})"
    if binding.revision:
        words += f" at revision {binding.revision}"
    words += f" with guardrails {binding.guardrails}"
    if binding.speedup != "none":
        words += f" and speedup {binding.speedup} by default"
    for part, digest in binding.digests.items():
        words += f" and {part} (contents {digest})"
    return words


def _guardrail_policy(card: ModelCard) -> Literal["required", "on", "off"]:
    if card.guardrails_required:
        return "required"
    return "on" if card.guardrails else "off"
