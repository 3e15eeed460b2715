"""Clips side by side keep their places and their colours."""

import numpy as np

from reelq.media.mosaic import side_by_side
from reelq.media.mp4 import Mp4Writer
from reelq.spec.mosaic import Mosaic


def test_shrunk_clips_fill_the_rows_in_order_and_the_rest_is_black(tmp_path):
    colours = np.array([(40 * index, 200, 250 - 40 * index) for index in range(5)], np.uint8)
    clips = [tmp_path / f"{index}.mp4" for index in range(5)]
    for path, colour in zip(clips, colours, strict=True):
        with Mp4Writer(path, 64, 32, 30) as writer:
            writer.write(np.full((3, 32, 64, 3), colour))
    frames = np.concatenate(list(side_by_side(clips, Mosaic(3, 2, (32, 16)))))
    expected = np.array([*colours, (0, 0, 0)]).reshape(2, 3, 3).repeat(16, 0).repeat(32, 1)
    assert frames.shape == (3, 32, 96, 3)
    assert np.abs(frames - expected).max() <= 1
