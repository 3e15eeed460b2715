"""The score of a transfer's drift, on painted scenes with planted faults."""

import cv2
import numpy as np
import pytest

from reelq.media.controls import derive
from reelq.media.fidelity import FidelityMeter


def scene(ball=True, stranger=False, frames=16):
    clip = np.full((frames, 144, 256, 3), (90, 130, 170), np.uint8)
    for time, frame in enumerate(clip):
        cv2.rectangle(frame, (0, 100), (256, 144), (140, 100, 40), -1)
        cv2.rectangle(frame, (190, 30), (230, 100), (230, 220, 200), -1)
        if ball:
            cv2.circle(frame, (30 + 6 * time, 70), 16, (200, 30, 30), -1)
        if stranger:
            cv2.circle(frame, (150 - 3 * time, 25), 12, (10, 10, 10), -1)
    return clip


def in_snow(clip):
    flakes = np.random.default_rng(0).random(clip.shape[:3]) < 0.02
    return np.where(flakes[..., None], 255, clip).astype(np.uint8)


def measure(reference, clip, is_scene=True):
    meter = FidelityMeter(is_scene=is_scene)
    for start in range(0, len(clip), 5):
        meter.add(reference[start : start + 5], clip[start : start + 5])
    return meter.result()


SOURCE = scene()
LOOKS = {
    "colour": 255 - SOURCE[..., ::-1],
    "night": (SOURCE * [0.2, 0.25, 0.4]).astype(np.uint8),
    "fog": (SOURCE * 0.3 + 160).astype(np.uint8),
    "snow": in_snow(SOURCE),
    "flicker": (SOURCE * 0.8 + 20 * (np.arange(16) % 3)[:, None, None, None]).astype(np.uint8),
}
FAULTS = {
    "shifted": np.roll(SOURCE, (8, 8), axis=(1, 2)),
    "frozen": SOURCE[[0] * 16],
    "late": SOURCE[[0] * 4 + list(range(12))],
    "lost": scene(ball=False),
    "invented": scene(stranger=True),
}


@pytest.mark.parametrize("look", LOOKS)
def test_another_look_scores_high(look):
    assert measure(SOURCE, LOOKS[look]).score > 0.95


@pytest.mark.parametrize("fault", FAULTS)
def test_drift_scores_low(fault):
    assert measure(SOURCE, FAULTS[fault]).score < 0.7


def test_the_worst_frame_is_the_one_that_lost_the_object():
    clip = SOURCE.copy()
    clip[9] = scene(ball=False)[9]
    assert measure(SOURCE, clip).worst_frame == 9


def test_under_a_control_only_what_the_clip_loses_counts():
    control = np.stack([derive("edge", "low", frame) for frame in SOURCE])
    assert measure(control, FAULTS["invented"], is_scene=False).score > 0.95
    assert measure(control, FAULTS["lost"], is_scene=False).score < 0.7


def test_what_cannot_be_compared_is_null():
    still, blank = measure(SOURCE[[0] * 8], SOURCE[[0] * 8]), measure(SOURCE * 0, SOURCE * 0)
    assert (still.score, still.edges, still.motion) == (1, 1, None)
    assert set(blank.model_dump().values()) == {None}
