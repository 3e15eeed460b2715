"""The JSON Lines that NVIDIA's cosmos-framework fine-tunes on, with a file for each split."""

import json
from contextlib import suppress
from typing import Any

from ....spec.job import Failure
from ..samples import TRAIN, Sample, to_line
from .writer import Layout

# NVIDIA's loader silently drops a clip that is outside of these limits.
_LEAST_FRAMES = 61
_MOST_SECONDS = 61


class CosmosSft(Layout):
    def refusal(self, sample: Sample) -> Failure | None:
        frames = sample.record["num_frames"]
        if frames < _LEAST_FRAMES:
            fault = f"fewer than {_LEAST_FRAMES} frames, and this has {frames}"
        elif (seconds := frames / sample.record["fps"]) > _MOST_SECONDS:
            fault = f"over {_MOST_SECONDS} s, and this lasts {seconds:.0f} s"
        else:
            return None
        return Failure(code="other_format", message=f"NVIDIA's loader drops clips of {fault}")

    def made_from(self, sample: Sample) -> list[str]:
        return [f"{sample.split}.jsonl"]

    def write(self, group: int, samples: list[Sample]) -> dict[str, str]:
        for sample in samples:
            self._lists[f"{sample.split}.jsonl"].write(to_line(_line(sample.record)))
        return super().write(group, samples)

    def finish(self) -> dict[str, str]:
        self._lists[f"{TRAIN}.jsonl"].flush()  # An empty dataset has the file too.
        return super().finish()


def _line(record: dict[str, Any]) -> dict[str, Any]:
    frames = record["num_frames"]
    window = {"start_frame": 0, "end_frame": frames - 1, "temporal_interval": 1}
    window["caption"] = record["prompt"]
    # The prompt that the model read states the clip's true size and length, so it is preferred.
    for text in record["prompt"], json.loads(record["provenance"])["request"]["prompt"]:
        with suppress(ValueError, RecursionError):
            if isinstance(structure := json.loads(text), dict):
                window["caption_json"] = structure
    return {
        "uuid": record["job_id"],
        "duration": frames / record["fps"],
        "width": record["width"],
        "height": record["height"],
        "nb_frames": frames,
        "framerate": record["fps"],
        "vision_path": record["file_name"],
        "t2w_windows": [window],
        "id": record["id"],
        "output_index": record["output_index"],
        "split": record.get("split", TRAIN),
    }
