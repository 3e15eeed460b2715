"""The JSON Lines that NVIDIA's cosmos-framework fine-tunes on, with a file for each split."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NotRequired, TypedDict

from ....spec.job import Failure, camera_artifact
from ..samples import TRAIN, File, Sample, to_line
from .writer import FormatWriter

# NVIDIA's loader silently drops a clip that is outside of these limits.
_MIN_FRAMES = 61
_MAX_SECONDS = 61


class _Window(TypedDict):
    """A span of a clip's frames, with its caption."""

    start_frame: int
    end_frame: int
    temporal_interval: int
    caption: str
    caption_json: NotRequired[dict[str, Any]]


class _SftLine(TypedDict):
    """What the loader reads of a clip. The keys from `id` on are only for people."""

    uuid: str
    duration: float
    width: int
    height: int
    nb_frames: int
    framerate: float
    vision_path: str
    t2w_windows: list[_Window]
    id: str
    output_index: int
    split: str
    camera: NotRequired[str]


class CosmosSft(FormatWriter):
    def refusal(self, sample: Sample) -> Failure | None:
        if sample.num_frames < _MIN_FRAMES:
            fault = f"fewer than {_MIN_FRAMES} frames, and this has {sample.num_frames}"
        elif _seconds(sample) > _MAX_SECONDS:
            fault = f"over {_MAX_SECONDS} s, and this lasts {_seconds(sample):.0f} s"
        else:
            return None
        return Failure(code="other_format", message=f"NVIDIA's loader drops clips of {fault}")

    def derived_files(self, sample: Sample) -> list[str]:
        return [f"{sample.split}.jsonl"]

    def write(self, group: int, samples: list[Sample]) -> list[File]:
        for sample in samples:
            self._lists[f"{sample.split}.jsonl"].writelines(map(to_line, _lines_for(sample)))
        return super().write(group, samples)

    def finish(self) -> list[File]:
        self._lists[f"{TRAIN}.jsonl"].flush()  # An empty dataset has the file too.
        return super().finish()


def _seconds(sample: Sample) -> float:
    return sample.num_frames / sample.fps


def _lines_for(sample: Sample) -> Iterator[_SftLine]:
    """Yield the clip's line, or else a line for each of its cameras."""
    if not sample.camera_clips:
        # The prompt that the model read states the clip's true size and length, so it is preferred.
        yield _line_for(sample, sample.prompt, sample.recipe["prompt"])
    for camera, clip in sample.camera_clips.items():
        if file := sample.files.get(camera_artifact(camera)):
            line = _line_for(sample, clip["prompt"])
            line["uuid"], line["camera"] = f"{sample.job_id}_{camera}", camera
            line["width"], line["height"] = clip["width"], clip["height"]
            line["vision_path"] = file.path
            yield line


def _line_for(sample: Sample, caption: str, better_caption: str = "") -> _SftLine:
    window = _Window(
        start_frame=0, end_frame=sample.num_frames - 1, temporal_interval=1, caption=caption
    )
    for text in caption, better_caption:
        with suppress(ValueError, RecursionError):
            structure = json.loads(text)
            if isinstance(structure, dict):
                window["caption_json"] = structure
    return _SftLine(
        uuid=sample.job_id,
        duration=_seconds(sample),
        width=sample.width,
        height=sample.height,
        nb_frames=sample.num_frames,
        framerate=sample.fps,
        vision_path=sample.file_name,
        t2w_windows=[window],
        id=sample.id,
        output_index=sample.output_index,
        split=sample.split,
    )
