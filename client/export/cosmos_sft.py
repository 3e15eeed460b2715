"""The JSON Lines that NVIDIA's cosmos-framework fine-tunes on, with a file for each split."""

import json
from contextlib import suppress
from typing import Any

from ...spec.job import Failure
from .loose_clips import LooseClips
from .samples import Sample, to_line
from .splits import SPLITS, TRAIN

# NVIDIA's loader drops a clip that is outside of these limits.
_LEAST_FRAMES = 61
_MOST_SECONDS = 61


class CosmosSft(LooseClips):
    _too_short = _too_long = 0

    def refusal(self, sample: Sample) -> Failure | None:
        if sample.record["num_frames"] == 1:
            return Failure(code="other_format", message="NVIDIA's loader takes no images")
        return None

    def write(self, group: int, samples: list[Sample]) -> dict[str, str]:
        for sample in samples:
            line = _line(sample.record)
            self._too_short += line["nb_frames"] < _LEAST_FRAMES
            self._too_long += line["duration"] > _MOST_SECONDS
            self._lists[f"{line['split']}.jsonl"].write(to_line(line))
        return super().write(group, samples)

    def finish(self) -> dict[str, str]:
        self._lists[f"{TRAIN}.jsonl"].flush()  # An empty dataset has the file too.
        for split in self._earlier_splits.intersection(SPLITS):
            if f"{split}.jsonl" not in self._lists:
                self._destination.delete(f"{split}.jsonl")
        for clips, fault in (
            (self._too_short, f"have fewer than {_LEAST_FRAMES} frames"),
            (self._too_long, f"last over {_MOST_SECONDS} s"),
        ):
            if clips:
                self.warnings.append(f"{clips:,} clip(s) {fault}, so NVIDIA's loader drops them")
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
