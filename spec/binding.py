"""A binding is what the workers of a pool agree on: the model, its guardrails and its speedup.

Pools, batches and recipes store it as a key, so its format never changes without a migration.
"""

import json

from .card import ModelCard

_FOLDER = "folder:"


def binding_of(card: ModelCard) -> str:
    model = _FOLDER + card.fingerprint if card.fingerprint else card.name
    policy = "required" if card.guardrails_required else "on" if card.guardrails else "off"
    speedup = [] if card.speedup == "none" else [card.speedup]
    return json.dumps([model, card.revision, policy, *speedup])


def describe_binding(binding: str, name: str | None = None) -> str:
    """The binding in words. `name` supplies a folder's path, which the key leaves out."""
    model, revision, policy, *speedup = json.loads(binding)
    if model.startswith(_FOLDER):
        model = f"{name or 'a folder'} (contents {model.removeprefix(_FOLDER)})"
    policy += f" and speedup {speedup[0]} by default" if speedup else ""
    return f"{model}{f' at revision {revision}' if revision else ''} with guardrails {policy}"
