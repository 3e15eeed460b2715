"""Runs the checks in order, and puts their findings into a report that holds no secret."""

import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, TypedDict

from .. import __version__
from ..deployment import place_in_pools
from ..jobs.settings import Settings, load_settings
from ..spec.errors import CannotServe
from ..spec.options import EngineOptions
from ..worker.hardware import Machine
from ..worker.placement import place
from .findings import Finding
from .machine import MachineChecks
from .model import ModelChecks
from .redaction import redact
from .services import ServiceChecks

_PACKAGES = "torch", "triton", "fa3-fwd", "diffusers", "transformers", "cosmos-guardrail", "boto3"


class DoctorReport(TypedDict):
    ok: bool
    platform: str
    versions: dict[str, str]
    findings: list[dict[str, Any]]
    """The fields of each `Finding`."""


def examine(
    options: EngineOptions, pools: Sequence[str], data_dir: Path | None, api_url: str | None
) -> Iterator[Finding]:
    """Yield each finding as soon as it is made. An empty `options.model` skips the model."""
    for finding in _findings(options, pools, data_dir, api_url):
        yield replace(finding, detail=redact(" ".join(finding.detail.split())))


def report(findings: Sequence[Finding]) -> DoctorReport:
    """Return what `reelq doctor --json` prints."""
    versions = {"reelq": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return {
        "ok": not any(finding.status == "fault" for finding in findings),
        "platform": platform.platform(),
        "versions": versions,
        "findings": [asdict(finding) for finding in findings],
    }


def _findings(
    options: EngineOptions, pools: Sequence[str], data_dir: Path | None, api_url: str | None
) -> Iterator[Finding]:
    services = None
    try:
        settings = load_settings(data_dir=data_dir)
        services = ServiceChecks(settings, api_url)
    except CannotServe as error:
        settings = Settings.model_construct()
        yield Finding("settings", "fault", error.message, "Correct it, and run this again")
    machine = Machine.detect(with_gpus=options.device != "cpu")
    yield from MachineChecks(machine, options, settings).run()
    if services:
        yield from services.run()
    if options.model:
        if services and services.db:
            place_worker = partial(place_in_pools, options, settings, pools, rebind=False)
        else:
            place_worker = partial(place, options)
        yield from ModelChecks(options, place_worker).run()
