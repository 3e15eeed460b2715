"""The file that `reelq bench serve` writes. It holds raw attempts and no derived figures.

Every later version must read these files, so never remove a field, and give a new one a default.
"""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ...spec.errors import InvalidRequest

FORMAT = 1

Verdict = Literal["valid", "blank", "frozen", "invalid", "http_error", "no_answer"]


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Workload(_Part):
    """The clip that every request of the benchmark asks for."""

    width: int = Field(gt=0)
    height: int = Field(gt=0)
    num_frames: int = Field(gt=0)
    fps: float = Field(gt=0)
    num_inference_steps: int = Field(gt=0)
    fields: dict[str, Any]
    """The other request fields that were sent."""
    prompt_sha256: str
    negative_prompt_sha256: str
    seeds: list[int]


class GpuRecord(_Part):
    name: str
    memory_mb: int


class Environment(_Part):
    """What a run ran on. Only reelq reports its setup, and only local GPUs are listed."""

    model: str | None = None
    revision: str | None = None
    device: str | None = None
    dtype: str | None = None
    versions: dict[str, str] = {}
    driver: str | None = None
    gpus: list[GpuRecord] | None = None
    client: dict[str, str] = {}


class RequestRecord(_Part):
    """One request, and the verdict on its answer."""

    url: str
    seed: int
    sent: float
    """This and `finished` are in seconds since the run's `started_at`."""
    finished: float
    status: int | None
    bytes: int
    sha256: str | None
    peak_memory_mb: float | None
    verdict: Verdict
    detail: str | None


class Run(_Part):
    """The requests to one server at one concurrency."""

    label: str
    replicas: int = Field(gt=0)
    layout: str | None
    gpus_per_replica: int | None
    concurrency: int = Field(gt=0)
    """The number of requests in flight for each replica."""
    rerun: bool
    """Whether this repeats an earlier run in the file, to show how much the results drift."""
    started_at: datetime
    environment: Environment
    warm_ups: list[RequestRecord]
    attempts: list[RequestRecord] = Field(min_length=1)


class _Header(_Part):
    format: int = FORMAT
    benchmark: Literal["serve"]


class ServeRecord(_Header):
    """A whole file."""

    workload: Workload
    runs: list[Run] = Field(min_length=1)


def read(path: Path) -> ServeRecord:
    """Read a file, or raise `InvalidRequest` with what is wrong with it."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidRequest(f"Cannot read {path}: {error.strerror}") from None
    try:
        text = data.decode(json.detect_encoding(data))
        found = _Header.model_validate_json(text).format
        if found > FORMAT:
            raise InvalidRequest(
                f"{path} has format {found}, and this reelq reads up to {FORMAT}; upgrade reelq"
            )
        return ServeRecord.model_validate_json(text)
    except UnicodeDecodeError:
        cause = "it is not text"
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
    raise InvalidRequest(f"{path} is not a whole file of `reelq bench serve` ({cause})")
