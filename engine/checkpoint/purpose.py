"""Reads what a checkpoint is for: its task, policy, domains, statistics and defaults.

Hub models, folders and exports all come through here. `reelq.json` goes before the checkpoint's
other files, and those go before its name.
"""

import re
from pathlib import Path
from typing import Any

from ...spec.card import ModelCard, Policy
from ...spec.errors import CannotServe
from ...spec.presets import DROID_POLICY, EDGE_DROID_POLICY
from . import framework
from .files import optional_json, refuse_any

REELQ, CHECKPOINT = "reelq.json", "checkpoint.json"
_CARD_KEYS = (
    "task",
    "policy",
    "domains",
    "action_stats",
    "use_system_prompt",
    "vocabulary",
    "defaults",
    "image_defaults",
    "transfer_defaults",
)


def with_purpose(card: ModelCard, folder: Path) -> ModelCard:
    """Add what the checkpoint in `folder` says of itself to a card that has its architecture."""
    own, found = _own_settings(folder), dict(card)
    names = _descriptive_name(card.name)
    if tasks := re.findall(r"text2image|image2video", names):
        found["task"] = tasks[-1]
    trained = (framework.training_config(folder) or {}).get("vlm_config") or {}
    # A distilled checkpoint's index has settled this already.
    if card.base or not card.architecture.is_distilled:
        found["use_system_prompt"] = trained.get("use_system_prompt", card.use_system_prompt)
    found |= {key: own[key] for key in _CARD_KEYS if key in own}
    policy = _stated_policy(card, names, folder)
    declared = own.get("policy", policy)
    if policy and isinstance(declared, dict):
        is_same_robot = declared.get("domain_name") in (None, policy["domain_name"])
        if is_same_robot:
            declared = policy | declared
    card = ModelCard.model_validate(found | {"policy": declared})
    _check_domains(card)
    return card


def ignored(folder: Path) -> list[str]:
    """Return the settings and tensors that the checkpoint's `reelq.json` declares harmless."""
    names = _own_settings(folder).get("ignore", [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise CannotServe(f"{folder / REELQ}: ignore should be a list of names")
    return names


def _own_settings(folder: Path) -> dict[str, Any]:
    own, known = optional_json(folder / REELQ), (*_CARD_KEYS, "ignore")
    unknown = [key for key in own if key not in known]
    refuse_any(f"{folder / REELQ} takes {', '.join(known)}, and not", unknown)
    return own


def _descriptive_name(name: str) -> str:
    """Return the last part of a hub id or path, after any folders that are named for a model."""
    *parents, last = name.lower().split("/")
    named_for_a_model = [part for part in parents if re.search("cosmos-?3|4step", part)]
    return "/".join([*named_for_a_model, last])


def _stated_policy(card: ModelCard, names: str, folder: Path) -> dict[str, Any] | None:
    """Return the policy that the checkpoint's files or name state, or else its base model's.

    NVIDIA's framework records a policy only for Edge, so Nano's is known by its name.
    """
    droid = DROID_POLICY if card.architecture.transformer.gated else EDGE_DROID_POLICY
    policy: Policy | None = droid if re.search(r"policy[-_]?droid", names) else card.policy
    known = policy.model_dump() if policy else None
    stated = optional_json(folder / CHECKPOINT).get("policy")
    if not stated:
        return known
    if not isinstance(stated, dict) or "domain_name" not in stated:
        raise CannotServe(f"{folder / CHECKPOINT}: its policy should have a domain_name")
    stated = {"fps" if key == "conditioning_fps" else key: value for key, value in stated.items()}
    if known and known["domain_name"] == stated["domain_name"]:
        return known | stated
    if stated["domain_name"] == droid.domain_name:
        return droid.model_dump() | stated
    return stated


def _check_domains(card: ModelCard) -> None:
    """Raise `CannotServe` if the card names an unknown domain, or one that the model cannot
    hold."""
    config, domains = card.architecture.transformer, card.all_domains
    named = list(card.action_stats) if isinstance(card.action_stats, dict) else []
    if card.policy:
        named.append(card.policy.domain_name)
    channels = config.action_channels or 0
    problems = [
        f"{name} is not a domain; declare it under domains" for name in named if name not in domains
    ]
    for name, domain in card.domains.items():
        if domain.id >= config.num_embodiment_domains or domain.width > channels:
            problems.append(
                f"{name} has id {domain.id} and {domain.width} values, and the model has "
                f"{config.num_embodiment_domains} domains of up to {channels}"
            )
    refuse_any(f"{card.name} needs another {REELQ}", problems)
