"""Numbered frames, distances and class ids, as simulators write them."""

import io
import tempfile

import cv2
import numpy as np
import OpenEXR
import pytest
from PIL import Image

from reelq.media.inputs import BadInput, probe, stream_frames
from reelq.spec.errors import InvalidRequest
from reelq.spec.frames import frames_in_order
from support.samples import counting, image, lossless, npy, numbered, quarters, video, zipped

ROWS, COLUMNS = np.mgrid[:48, :64]
# A wall that slants away, and moves away too, so that no single frame spans the clip's range.
METRES = np.stack([2 + COLUMNS // 8 + 3 * step for step in range(4)]).astype(np.float32)
IDS = np.stack([(COLUMNS + 8 * step) // 16 % 4 + 4 * (ROWS // 24) for step in range(4)])


def read(content, conversion=None, count=4, fit="levels", size=(64, 48), **options):
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.flush()
        frames = stream_frames(file, *size, count, fit=fit, conversion=conversion, **options)
        return np.stack(list(frames))


def probed(content):
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.flush()
        return probe(file)


def exr(**channels):
    file = io.BytesIO()
    OpenEXR.File({"type": OpenEXR.scanlineimage}, channels).write(file)
    return file.getvalue()


def packed(metres):
    number = (metres / 1000 * (2**24 - 1)).round().astype(np.uint32)
    return np.dstack([number & 255, number >> 8 & 255, number >> 16]).astype(np.uint8)


def inverse_depth(metres, near, far):
    return ((1 / metres - 1 / far) / (1 / near - 1 / far)).clip(0, 1) * 255


def in_palette(ids):
    picture = Image.fromarray(ids.astype(np.uint8))
    picture.putpalette(bytes(range(255, 0, -1)) * 3)
    return image(picture)


MILLIMETRES = (1000 * METRES).astype(np.uint16)
DEPTHS = {
    "16-bit PNG": lambda: numbered(map(image, MILLIMETRES)),
    "16-bit PNG in RGB": lambda: numbered(
        cv2.imencode(".png", np.dstack([frame] * 3))[1].tobytes() for frame in MILLIMETRES
    ),
    "16-bit video": lambda: lossless(MILLIMETRES, "gray16le", "gray16le"),
    "EXR with Z": lambda: numbered((exr(Z=frame, R=frame * 0) for frame in METRES), "exr"),
    "EXR in RGB": lambda: numbered((exr(R=frame, G=frame, B=frame) for frame in METRES), "exr"),
    "arrays": lambda: numbered((npy(frame[..., None]) for frame in METRES), "npy"),
    "one array": lambda: npy(METRES.astype(">f8")),
    "float TIFF": lambda: numbered((image(frame, "TIFF") for frame in METRES), "tiff"),
}


@pytest.mark.parametrize("form", DEPTHS)
def test_distances_become_inverse_depth_over_the_whole_clip(form):
    content = DEPTHS[form]()
    found = probed(content)
    assert (found.kind, found.num_frames, found.pixels) == ("video", 4, "deep")
    expected = inverse_depth(METRES, METRES.min(), METRES.max())
    assert np.abs(read(content, "metric") - expected[..., None]).max() <= 0.51


def test_carla_packs_metres_and_a_range_fixes_their_scale():
    content = numbered(image(packed(frame)) for frame in METRES)
    assert probed(content).pixels == "color"
    frames = read(content, "carla", depth_range=(3, 10))
    assert np.abs(frames - inverse_depth(METRES, 3, 10)[..., None]).max() <= 0.51


def test_holes_are_far_and_a_stray_pixel_sets_no_scale():
    flawed = METRES.repeat(4, axis=1).repeat(4, axis=2)
    flawed[:, 0, 0], flawed[:, 8:16, :4] = 1e-3, [0, np.nan, np.inf, -1]
    frames = read(npy(flawed), "metric", size=(256, 192))[..., 0]
    assert not frames[:, 8:16, :4].any()
    expected = inverse_depth(METRES, METRES.min(), METRES.max())
    assert np.abs(frames[:, 16::4, ::4] - expected[:, 4:]).max() <= 0.51


CLASSES = {
    "grey PNG": lambda: numbered(map(image, IDS.astype(np.uint8))),
    "palette": lambda: numbered(map(in_palette, IDS)),
    "16-bit video": lambda: lossless(IDS.astype(np.uint16), "gray16le", "gray16le"),
    "red channel": lambda: numbered(
        image(np.dstack([frame, 0 * frame, 0 * frame]).astype(np.uint8)) for frame in IDS
    ),
}


@pytest.mark.parametrize("form", CLASSES)
def test_an_id_has_one_clear_colour_in_every_form(form):
    frames = read(CLASSES[form](), "ids")
    np.testing.assert_array_equal(frames, read(npy(IDS), "ids"))
    colors = np.stack([np.unique(frames[number == IDS], axis=0) for number in range(8)])
    assert colors.shape == (8, 1, 3)
    assert colors[1, 0].tolist() == [86, 117, 191], "a stored job must get its colours again"
    distances = np.abs(colors.astype(int) - colors[:, 0]).sum(axis=2)
    assert distances[~np.eye(8, dtype=bool)].min() > 60


NOT_WHAT_THEY_CLAIM = {
    "flat depth": (lambda: npy(METRES * 0 + 5), "metric", "5 everywhere"),
    "negative depth": (lambda: npy(-METRES), "metric", "no distance above 0"),
    "coloured depth": (lambda: lossless([quarters()] * 4), "metric", "has colours"),
    "compressed CARLA": (lambda: video(list(map(packed, METRES))), "carla", "without loss"),
    "grey CARLA": (lambda: npy(METRES), "carla", "not packed"),
    "ids as colours": (CLASSES["red channel"], "colors", "set its format to ids"),
    "compressed ids": (video, "ids", "blended"),
    "fractions as ids": (lambda: npy(METRES / 7), "ids", "blended"),
    "ids as a mask": (CLASSES["grey PNG"], "mask", "keep nothing"),
    "two sizes": (lambda: numbered([image(), image(quarters(32, 32))]), None, "Frame 1 is 32x32"),
    "a picture as EXR": (
        lambda: numbered([exr(R=METRES[0], G=METRES[1], B=METRES[2])] * 2, "exr"),
        "metric",
        "none of them is clearly depth",
    ),
    "objects": (lambda: npy(np.array([[[None] * 8] * 8] * 2)), "metric", "save numbers"),
    "a gap": (lambda: zipped(dict.fromkeys(["1.png", "2.png", "4.png"], image())), None, "2.png"),
}


@pytest.mark.parametrize("case", NOT_WHAT_THEY_CLAIM)
def test_a_file_that_cannot_be_what_it_claims_is_refused(case):
    content, conversion, words = NOT_WHAT_THEY_CLAIM[case]
    with pytest.raises(BadInput, match=words):
        read(content(), conversion)


@pytest.mark.parametrize("white", [np.uint8(255), np.uint8(1), np.uint16(65535), np.bool_(True)])
def test_a_mask_keeps_what_is_white(white):
    kept = IDS == 2
    np.testing.assert_array_equal(read(npy(kept * white), "mask")[..., 0], kept * 255)


def test_numbered_frames_play_in_numeric_order_from_either_end():
    content = numbered(map(image, counting(5)))
    found = probed(content)
    assert (found.num_frames, found.fps, found.pixels) == (5, None, "grey_in_color")
    np.testing.assert_array_equal(read(content, fit="crop", count=9), counting(5))
    np.testing.assert_array_equal(read(content, fit="crop", count=2, keep="last"), counting(5)[3:])


def test_a_whole_picture_is_stretched_and_loses_no_margin():
    picture = np.zeros((48, 96, 3), np.uint8)
    picture[:, :6] = 255
    assert read(image(picture), size=(48, 48), whole=True)[0, :, :3].all()
    assert not read(image(picture), size=(48, 48)).any()


def test_only_frames_count_and_a_regular_stride_is_no_gap():
    names = ["cam1_110.PNG", "cam1_90.PNG", "cam1_100.PNG", "boxes.json", "._cam1_90.PNG"]
    assert frames_in_order(names) == ["cam1_90.PNG", "cam1_100.PNG", "cam1_110.PNG"]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["0.png", "1.png", "3.png"], "missing between 1.png and 3.png"),
        (["rgb_0.png", "depth_0.png"], "not frames of one series"),
        (["c0_0.png", "c0_1.png", "c1_0.png", "c1_1.png"], "not frames of one series"),
        (["1.png", "01.png", "2.png"], "same number"),
        (["notes.txt"], "no frame"),
    ],
)
def test_a_folder_that_is_not_one_whole_series_is_refused(names, words):
    with pytest.raises(InvalidRequest, match=words):
        frames_in_order(names)
