"""Turns a job, or a record of an export, into the request that makes its clip again."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from ..spec.errors import InvalidRequest
from ..spec.job import Job, Provenance
from ..spec.prompts import upsampled_fields
from ..spec.request import RELEASE, fields_with
from ..spec.traits import Trait
from ..spec.upload import inputs_of
from .admin import AdminClient
from .export.destination import sha256_of
from .export.formats import FORMATS
from .manifest.files import is_url

_MAX_RECORD_BYTES = 16 << 20
_RECORDS_FILES = list(dict.fromkeys(entry.records_file for entry in FORMATS.values()))


class _ExportedRecord(BaseModel):
    """What remaking needs of an export's record. All but the hash are JSON text."""

    sha256: str
    provenance: str
    request: str = "{}"
    sources: str = "{}"
    upsampled_prompt: str | None = None


@dataclass(frozen=True)
class Original:
    """A clip that is to be made again, and what is known of how it was made."""

    submitted: dict[str, Any]
    """Its request, which is empty for a record that release 1 wrote."""
    provenance: Provenance
    sha256: str
    sources: dict[str, str]
    """The path or URL that each input came from, where that is known."""

    @classmethod
    def of_job(cls, job: Job) -> Self:
        if not (job.provenance and job.output):
            raise InvalidRequest(f"--from: job {job.id} is {job.status}, and has made no clip")
        submitted = _with_upsampled(job.request, job.upsampled_prompt)
        return cls(submitted, job.provenance, job.output.sha256, sources={})

    @classmethod
    def of_file(cls, path: Path) -> Self:
        """Read the original from an exported clip's list, or from one record or job as JSON."""
        try:
            if path.suffix.lower() in (".mp4", ".png"):
                document = _record_of_clip(path)
            else:
                with path.open("rb") as file:
                    document = json.loads(file.read(_MAX_RECORD_BYTES))
            if "output" in document:
                return cls.of_job(Job.model_validate(document))
            record = _ExportedRecord.model_validate(document)
            upsampled = json.loads(record.upsampled_prompt or "null")
            return cls(
                submitted=_with_upsampled(json.loads(record.request), upsampled),
                provenance=Provenance.model_validate_json(record.provenance),
                sha256=record.sha256,
                sources=dict(json.loads(record.sources)),
            )
        except OSError as error:
            raise InvalidRequest(f"--from: cannot read {path}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError, RecursionError):
            raise InvalidRequest(
                f"--from: {path} is not one record; name an exported clip, or save one line of "
                "metadata.jsonl to a file"
            ) from None

    def request(self) -> dict[str, Any]:
        """Return the request that makes the same clip, whatever defaults a server has by now."""
        recipe = self.provenance.request
        request = dict(self.submitted)
        for name in fields_with(Trait.DELIVERY):
            request.pop(name, None)
        for name in fields_with(Trait.SAMPLING):
            request[name] = recipe.get(name)
        release = recipe.get("release", 2)
        if release < RELEASE:
            request["as_release"] = release
        if request["schedule"] == "checkpoint":
            del request["flow_shift"]
        # Actions, controls and views take their shape from inputs, and add to the prompt.
        if not (request.get("action_mode") or request.get("controls") or request.get("views")):
            for name in fields_with(Trait.EDITS_PROMPT):
                request.pop(name, None)
            request.pop("aspect_ratio", None)
            request |= _final_texts_and_shape(recipe)
        return {name: value for name, value in request.items() if value is not None}

    def with_inputs(self, client: AdminClient, request: dict[str, Any]) -> dict[str, Any]:
        """Return the request, after uploading from its source each input that the server lacks."""
        for name, upload in inputs_of(request).items():
            if client.has_upload(upload):
                continue
            source = self.sources.get(name, "")
            if not (is_url(source) or os.path.exists(source)):  # noqa: PTH110 (never raises)
                where = f"there is no file {source}" if source else "its source is not recorded"
                raise InvalidRequest(
                    f"{name}: the server lacks the upload, and {where}; name it with its flag"
                )
            request = json.loads(json.dumps(request).replace(upload, client.upload(source)))
        return request

    def differences(self, job: Job) -> list[str]:
        """Describe how the original was made otherwise than the job's clip."""
        assert job.provenance
        old, new = self.provenance, job.provenance
        found = []
        for name in "model", "revision", "device", "dtype", "layout":
            if getattr(old, name) != getattr(new, name):
                found.append(f"{name} was {getattr(old, name)}")
        for layout in old.resumed_from:
            if layout != old.layout:
                found.append(f"its first steps ran in layout {layout}")
        if old.shared_steps or new.shared_steps:
            found.append("one of the two shared its steps with other jobs")
        for library, version in old.versions.items() - new.versions.items():
            found.append(f"{library} was {version}")
        for name, value in old.request.items():
            if new.request.get(name, value) != value and name not in ("warnings", "version"):
                found.append(f"{name} was another")
        return found


def _with_upsampled(request: dict[str, Any], upsampled: dict[str, Any] | None) -> dict[str, Any]:
    """Put an upsampled prompt into its request, since a language model would write another."""
    return request | upsampled_fields(upsampled) if upsampled else request


def _final_texts_and_shape(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that ask for a recipe's texts, size, length and input as they are."""
    fields = {
        "prompt": recipe.get("prompt"),
        "negative_prompt": recipe.get("negative_prompt"),
        "system_prompt": recipe.get("system_prompt"),
        "use_system_prompt": recipe.get("system_prompt") is not None,
        "size": f"{recipe.get('width')}x{recipe.get('height')}",
        "num_frames": recipe.get("num_frames"),
        "generate_sound": bool(recipe.get("sound_samples")),
        "input": recipe.get("input"),
    }
    if str(fields["input"]).startswith("video_"):
        fields["condition_frame_indexes_vision"] = recipe.get("condition_frame_indexes_vision")
        fields["condition_video_keep"] = recipe.get("condition_video_keep")
    return fields


def _record_of_clip(clip: Path) -> Any:
    """Find a clip's record by its content, in the list of the export that it lies in."""
    digest = sha256_of(clip)
    if digest is None:
        raise InvalidRequest(f"--from: there is no file {clip}")
    for line in _listed_above(clip):
        if digest.encode() in line:
            record = json.loads(line)
            cameras = json.loads(record.get("camera_clips") or "{}")
            if digest in (record["sha256"], *(clip["sha256"] for clip in cameras.values())):
                return record
    raise InvalidRequest(f"--from: no metadata.jsonl in a folder above {clip} lists that clip")


def _listed_above(clip: Path) -> Iterator[bytes]:
    """Yield the lines of each list of records in the folders above a clip, the nearest first."""
    for folder in clip.absolute().parents:
        for name in _RECORDS_FILES:
            with suppress(OSError), (folder / name).open("rb") as file:
                yield from file
