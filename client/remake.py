"""Turns a job, or a record of an export, into the request that makes its clip again."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..spec.batch import BATCH_WIDE
from ..spec.errors import InvalidRequest
from ..spec.job import Job, Provenance
from ..spec.prompts import upsampled_fields
from ..spec.request import RELEASE
from ..spec.upload import inputs_of
from .client import Client
from .export.destination import sha256_of
from .manifest.files import is_url

_MOST_BYTES = 16 << 20
_LISTS = ("metadata.jsonl", "meta/clips.jsonl")
# A server may have other defaults for these by now, so the resolved values are asked for.
_SAMPLING = (
    *("seed", "fps", "num_inference_steps", "guidance_scale", "guidance_interval", "schedule"),
    *("flow_shift", "speedup", "attention_tolerance", "crf", "lossless", "max_sequence_length"),
)
# These shaped the final texts, and would be applied to them a second time.
_TEXT_SWITCHES = ("use_resolution_template", "use_duration_template", "upsample_prompt")


@dataclass(frozen=True)
class Original:
    submitted: dict[str, Any]
    """Empty for a record that release 1 wrote."""
    provenance: Provenance
    sha256: str
    sources: dict[str, str]

    @classmethod
    def of_job(cls, job: Job) -> "Original":
        if not (job.provenance and job.output):
            raise InvalidRequest(f"--from: job {job.id} is {job.status}, and has made no clip")
        return cls(
            _as_rendered(job.request, job.upsampled_prompt), job.provenance, job.output.sha256, {}
        )

    @classmethod
    def of_file(cls, path: Path) -> "Original":
        """`path` is an exported clip, or holds one record or one job as JSON."""
        try:
            if path.suffix.lower() in (".mp4", ".png"):
                found = _record_of_clip(path)
            else:
                with path.open("rb") as file:
                    found = json.loads(file.read(_MOST_BYTES))
            if "output" in found:
                return cls.of_job(Job.model_validate(found))
            submitted, sources = (
                json.loads(found.get(key, "{}")) for key in ("request", "sources")
            )
            provenance = Provenance.model_validate_json(found["provenance"])
            submitted = _as_rendered(submitted, json.loads(found.get("upsampled_prompt") or "null"))
            return cls(submitted, provenance, found["sha256"], dict(sources))
        except OSError as error:
            raise InvalidRequest(f"--from: cannot read {path}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError, RecursionError):
            raise InvalidRequest(
                f"--from: {path} is not one record; name an exported clip, or save one line of "
                "metadata.jsonl to a file"
            ) from None

    def request(self) -> dict[str, Any]:
        recipe, ignored = self.provenance.request, {*BATCH_WIDE, "metadata", "expires_after"}
        request = {name: each for name, each in self.submitted.items() if name not in ignored}
        request |= {name: recipe.get(name) for name in _SAMPLING}
        if (release := recipe.get("release", 2)) < RELEASE:
            request["as_release"] = release
        if request["schedule"] == "checkpoint":
            del request["flow_shift"]
        # Actions and controls take the clip's shape from their inputs, and add to the prompt.
        if not (request.get("action_mode") or request.get("controls")):
            for name in *_TEXT_SWITCHES, "aspect_ratio":
                request.pop(name, None)
            request |= _resolved_clip(recipe)
        return {name: value for name, value in request.items() if value is not None}

    def with_inputs(self, client: Client, request: dict[str, Any]) -> dict[str, Any]:
        """The request, with each input that the server lacks uploaded again from its source."""
        for name, upload in inputs_of(request).items():
            if not client._has_upload(upload):
                source = self.sources.get(name, "")
                if not (is_url(source) or os.path.isfile(source)):  # noqa: PTH113 (never raises)
                    where = f"there is no file {source}" if source else "its source is not recorded"
                    raise InvalidRequest(
                        f"{name}: the server lacks the upload, and {where}; name it with its flag"
                    )
                request = json.loads(json.dumps(request).replace(upload, client.upload(source)))
        return request

    def differences(self, job: Job) -> list[str]:
        """What differs in how the job's clip was made."""
        assert job.provenance
        old, new = self.provenance, job.provenance
        changed = [
            f"{name} was {getattr(old, name)}"
            for name in ("model", "revision", "device", "dtype", "layout")
            if getattr(old, name) != getattr(new, name)
        ]
        changed += [
            f"its first steps ran in layout {each}"
            for each in old.resumed_from
            if each != old.layout
        ]
        if old.shared_steps or new.shared_steps:
            changed.append("one of the two shared its steps with other jobs")
        changed += [
            f"{name} was {each}" for name, each in old.versions.items() - new.versions.items()
        ]
        return changed + [
            f"{name} was another"
            for name, value in old.request.items()
            if new.request.get(name, value) != value and name not in ("warnings", "version")
        ]


def _as_rendered(request: dict[str, Any], upsampled: dict[str, Any] | None) -> dict[str, Any]:
    """A language model that was asked again would write another prompt."""
    return request | (upsampled_fields(upsampled) if upsampled else {})


def _resolved_clip(recipe: dict[str, Any]) -> dict[str, Any]:
    texts = "prompt", "negative_prompt", "system_prompt"
    fields = {name: recipe.get(name) for name in (*texts, "num_frames", "input")}
    fields["size"] = f"{recipe.get('width')}x{recipe.get('height')}"
    fields["use_system_prompt"] = fields["system_prompt"] is not None
    fields["generate_sound"] = bool(recipe.get("sound_samples"))
    if str(fields["input"]).startswith("video_"):
        for name in "condition_frame_indexes_vision", "condition_video_keep":
            fields[name] = recipe.get(name)
    return fields


def _record_of_clip(clip: Path) -> Any:
    """A clip is looked up by its content, in the list of the export that it lies in."""
    if (digest := sha256_of(clip)) is None:
        raise InvalidRequest(f"--from: there is no file {clip}")
    for line in _lines_above(clip):
        if digest.encode() in line and (record := json.loads(line))["sha256"] == digest:
            return record
    raise InvalidRequest(f"--from: no metadata.jsonl in a folder above {clip} lists that clip")


def _lines_above(clip: Path) -> Iterator[bytes]:
    for path in (folder / name for folder in clip.absolute().parents for name in _LISTS):
        with suppress(OSError), path.open("rb") as file:
            yield from file
