"""Whatever a file says of its colours, crop, fields or tracks gives the picture that was drawn."""

import io
import struct
import tempfile
from fractions import Fraction

import av
import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from reelq.media.controls import derive
from reelq.media.inputs import BadInput, stream_frames
from reelq.media.movies import read_movie, sample_movie
from reelq.media.stills import read_still
from reelq.media.tracks import measure_movie
from support.actions import pixels
from support.samples import QUARTERS, corners, counting, image, png_chunk, quarters, video

# From linear sRGB, as ITU-R BT.2087 and the Display P3 profile give them.
TO_BT2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
TO_P3 = [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]


def still(content):
    return np.asarray(read_still(io.BytesIO(content)))


def movie(content, count=1, **options):
    return np.stack([*read_movie(io.BytesIO(content), count, **{"from_end": False} | options)])


def assert_drawn(frame, tolerance=5):
    assert frame.shape == (48, 64, 3)
    assert np.abs(corners(frame) - QUARTERS).max() <= tolerance


def light_of(levels):
    signal = levels / 255
    return np.where(signal < 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def stored_as(transfer, matrix):
    """The quarters from 0 to 1, in other primaries and through a transfer function."""
    light = light_of(quarters()) @ np.transpose(matrix)
    if transfer == 16:
        power = (light * 0.0203) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    if transfer == 18:
        scene = 0.203 * light * (0.203 * light @ [0.2627, 0.678, 0.0593])[..., None] ** (-1 / 6)
        bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    return light if transfer == 8 else 1.055 * light ** (1 / 2.4) - 0.055


def encoded(frames, format="mp4", codec="libx264", times=None, options=None, **attributes):
    """`frames` are FFmpeg's, in the form in which they are stored."""
    file = io.BytesIO()
    with av.open(file, "w", format) as container:
        stream = container.add_stream(codec, 24, options or {})
        stream.width, stream.height = frames[0].width, frames[0].height
        stream.pix_fmt = frames[0].format.name
        for name, value in attributes.items():
            setattr(stream.codec_context, name, value)
        for time, frame in zip(times or range(len(frames)), frames, strict=True):
            frame.pts, frame.time_base = time, Fraction(1, 24)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def frame_of(array, source="rgb24", format="yuv420p", **options):
    return av.VideoFrame.from_ndarray(array, source).reformat(format=format, **options)


COLOURS = {
    "HLG": (9, 18, TO_BT2020),
    "PQ": (9, 16, TO_BT2020),
    "BT.2020": (9, 1, TO_BT2020),
    "Display P3": (12, 13, TO_P3),
    "linear": (1, 8, np.eye(3)),
}


@pytest.mark.parametrize("name", COLOURS)
def test_hdr_and_wide_gamuts_come_out_in_srgb(name):
    primaries, transfer, matrix = COLOURS[name]
    signal = stored_as(transfer, matrix)
    deep = (signal * 65535).round().astype(np.uint16)
    frame = frame_of(deep, "rgb48le", "yuv444p10le", dst_colorspace="itu709", dst_color_range=1)
    tags = dict(color_primaries=primaries, color_trc=transfer, colorspace=1, color_range=1)
    assert_drawn(movie(encoded([frame], options={"crf": "1"}, **tags))[0])

    def as_png(levels):
        png = image(levels)
        return png[:33] + png_chunk(b"cICP", bytes([primaries, transfer, 0, 1])) + png[33:]

    # One of PQ's 256 levels is 4% of the light, so an image of 8 bits is compared in light.
    coarse, heic = (signal * 255).round().astype(np.uint8), io.BytesIO()
    assert np.abs(light_of(corners(still(as_png(coarse)))) - light_of(QUARTERS)).max() < 0.04

    avif = image(coarse, "AVIF")
    at = avif.index(b"nclx") + 4
    tagged = avif[:at] + struct.pack(">2H", primaries, transfer) + avif[at + 4 :]
    np.testing.assert_array_equal(still(tagged), still(as_png(still(avif))))
    tags = dict(color_primaries=primaries, transfer_characteristics=transfer, matrix_coefficients=0)
    pillow_heif.from_pillow(Image.fromarray(coarse)).save(heic, quality=-1, chroma=444, **tags)
    np.testing.assert_array_equal(still(heic.getvalue()), still(as_png(coarse)))


def test_hdr_highlights_are_squeezed_and_not_clipped():
    ramp = np.linspace(0.75, 1, 64)[None, :, None].repeat(16, 0).repeat(3, 2)  # From paper white.
    frame = frame_of((ramp * 65535).astype(np.uint16), "rgb48le", "gbrp10le")
    row = movie(encoded([frame], "matroska", "ffv1", color_primaries=9, color_trc=18))[0, 8, :, 0]
    assert 240 <= row[0] < row[20] < row[-1] and (np.diff(row.astype(int)) >= 0).all()


@pytest.mark.parametrize(("matrix", "span"), [("itu709", 1), ("itu709", 2), ("itu601", 2)])
def test_a_videos_matrix_and_range_are_followed(matrix, span):
    frame = frame_of(quarters(), dst_colorspace=matrix, dst_color_range=span)
    assert_drawn(movie(encoded([frame], colorspace=frame.colorspace, color_range=span))[0])


def test_a_pngs_older_colour_tags_are_followed():
    png = image((stored_as(8, TO_P3) * 255).round().astype(np.uint8))
    p3 = struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)
    tags = png_chunk(b"gAMA", struct.pack(">I", 100_000)) + png_chunk(b"cHRM", p3)
    assert_drawn(still(png[:33] + tags + png[33:]), 8)
    plain = image()
    assert_drawn(still(plain[:33] + png_chunk(b"gAMA", struct.pack(">I", 45455)) + plain[33:]), 0)


def test_a_heic_photo_is_turned_once():
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    stored = Image.fromarray(np.rot90(quarters()))
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    pillow_heif.from_pillow(stored).save(file, quality=95, exif=exif.tobytes(), icc_profile=profile)
    assert_drawn(still(file.getvalue()))
    with pytest.raises(BadInput, match="HEIC photo is damaged"):
        still(file.getvalue()[:100])


def test_deep_greys_keep_their_transparency_and_direction():
    levels = np.array([[0, 100 * 257]], np.uint16)
    assert still(image(levels, transparency=0))[0, :, 0].tolist() == [255, 100]
    black_is_zero = struct.pack("<HHIH", 262, 3, 1, 1)
    inverted = image(levels, "TIFF").replace(black_is_zero, black_is_zero[:-2] + bytes(2))
    assert still(inverted)[0, :, 0].tolist() == [255, 155]


@pytest.mark.parametrize(
    ("format", "codec", "stored"),
    [
        ("mov", "prores_ks", "yuva444p10le"),
        ("webm", "libvpx-vp9", "yuva420p"),
        ("mov", "png", "rgba"),
    ],
)
def test_a_transparent_video_is_on_white_like_an_image(format, codec, stored):
    keyed = np.dstack([quarters(), np.full((48, 64), 255, np.uint8)])
    keyed[:24, :32, 3] = 0
    seen = corners(movie(encoded([frame_of(keyed, "rgba", stored)], format, codec))[0])
    assert seen[0, 0].tolist() == [255] * 3 and np.abs(seen[1] - QUARTERS[1]).max() <= 6


def test_the_crop_of_a_container_comes_before_its_turn():
    """MP4 calls it the clean aperture. Adding its box makes all the boxes around it larger."""
    padded = np.pad(np.rot90(quarters()), ((4, 12), (16, 0), (0, 0)))

    def turned(stream):
        stream.set_display_rotation(-90)

    mp4 = bytearray(video([padded] * 2, prepare=turned))
    clap = struct.pack(">I4s8i", 40, b"clap", 48, 1, 64, 1, 8, 1, -4, 1)
    for box in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        at = mp4.rindex(box) - 4
        size = int.from_bytes(mp4[at : at + 4])
        mp4[at : at + 4] = (size + len(clap)).to_bytes(4)
    mp4[at + size : at + size] = clap
    assert_drawn(movie(bytes(mp4))[0])


def through_filter(mp4, description):
    """Rewrites the stream's own headers."""
    file = io.BytesIO()
    with av.open(io.BytesIO(mp4)) as source, av.open(file, "w", "mp4") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        bitstream = av.BitStreamFilterContext(description, source.streams.video[0], stream)
        for packet in (each for each in source.demux() if each.size):
            for changed in bitstream.filter(packet):
                changed.stream = stream
                target.mux(changed)
    return file.getvalue()


def test_the_crop_and_turn_in_a_stream_hold_for_every_frame():
    stored = np.pad(np.rot90(quarters(), -1), ((0, 0), (16, 0), (0, 0)))
    headers = "h264_metadata=crop_left=16:display_orientation=insert:rotate=90"
    content = through_filter(video([stored] * 4), headers)
    for frame in (*movie(content, 4), *movie(content, from_end=True)):
        assert_drawn(frame)
    with pytest.raises(BadInput, match="colour matrix 8"):
        movie(through_filter(video(), "h264_metadata=matrix_coefficients=8"))


@pytest.mark.parametrize(
    "stored",
    [
        dict(options={"flags": "+ildct+ilme", "x264-params": "tff=1", "crf": "10"}),
        dict(format="matroska", codec="mpeg4", field_order=2, bit_rate=10**7),
    ],
    ids=["says the stream", "says the container"],
)
def test_interlaced_frames_are_not_combed_and_keep_their_number(stored):
    frames = np.zeros((6, 64, 128, 3), np.uint8)
    for field in range(12):
        frames[field // 2, field % 2 :: 2, 8 * field : 8 * field + 16] = 255
    content = encoded([*map(frame_of, frames)], **stored)
    seen = movie(content, 9)[:, 8:-8, :, 0].astype(int)
    assert len(seen) == 6 and np.abs(np.diff(seen[1:-1], axis=1)).mean(axis=1).max() < 50
    np.testing.assert_array_equal(movie(content, 2, from_end=True), movie(content, 6)[4:])


def test_the_default_track_is_played():
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        streams = [container.add_stream("ffv1", 24, width=64, height=48) for _ in range(2)]
        streams[1].disposition = av.stream.Disposition.default.value
        for stream, drawn in zip(streams, (255 - quarters(), quarters()), strict=True):
            container.mux([*stream.encode(frame_of(drawn)), *stream.encode(None)])
    assert_drawn(movie(file.getvalue())[0])


def test_only_missing_pixels_make_an_image_damaged():
    jpeg, png = image(pixels(1, 64, 48)[0], "JPEG"), image(pixels(1, 64, 48)[0])
    trailer = np.random.default_rng(0).bytes(4000)
    for whole in (jpeg[:-2], jpeg[:-2] + bytes(16) + trailer, jpeg + trailer):
        np.testing.assert_array_equal(still(whole), still(jpeg))
    for whole in (png[:-12], png[:33] + png_chunk(b"tEXt", b"a\0b")[:-1] + b"?" + png[33:]):
        np.testing.assert_array_equal(still(whole), still(png))
    for cut in (jpeg[:-12], jpeg[: len(jpeg) // 2], png[:-60]):
        with pytest.raises(OSError):
            still(cut)


def test_an_odd_exif_tag_does_not_matter():
    entries = struct.pack("<HHI4sHHI4s", 0x112, 3, 1, b"\6", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + entries + bytes(4)
    assert_drawn(still(image(np.rot90(quarters()).copy(), "JPEG", exif=exif)))


def test_only_missing_frames_make_a_video_cut_short():
    mkv, avi = video(list(pixels(24, 64, 48)), "matroska"), video(format="avi", codec="mpeg4")
    at = avi.index(b"strh") + 40
    unfinished = avi[:4] + b"\xff" * 4 + avi[8:at] + (1 << 30).to_bytes(4, "little") + avi[at + 4 :]
    assert len(movie(unfinished, 30, from_end=True)) == 8
    for whole in (mkv.replace(b"00:00:01.", b"00:00:09."), mkv[:-10]):
        assert whole != mkv and len(movie(whole, 30, from_end=True)) == 24
    with pytest.raises(BadInput, match="cut short"):
        movie(mkv[: len(mkv) // 2], from_end=True)


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_a_variable_rate_is_measured_and_made_even(format):
    def clip(times):
        frames = [frame_of(frame) for frame in counting(len(times))]
        return io.BytesIO(encoded(frames, format, times=times, options={"qp": "0"}))

    def numbers(file, count, fps, from_end=False):
        pictures = sample_movie(file, count, fps, from_end=from_end, view="shown")
        return [round(np.mean(picture) / 4) for picture in pictures]

    steady, varying = clip(range(9)), clip([0, 2, 4, 6, 8, 14, 20, 26, 32])
    assert measure_movie(steady) == (9, 24)
    assert measure_movie(varying) == (9, pytest.approx(6, rel=0.07))
    assert numbers(steady, 9, 24) == numbers(steady, 9, 23.976) == list(range(9))
    assert numbers(steady, 9, 8) == [0, 3, 6]
    assert numbers(steady, 3, 12, from_end=True) == [4, 6, 8]
    assert numbers(varying, 5, 4) == [0, 3, 5, 6, 7]


@pytest.mark.parametrize(
    ("stored", "source", "scale"),
    [("gray", "gray", 1), ("gray16le", "gray16le", 257), ("bgr0", "gray", 1)],
)
def test_a_control_keeps_its_levels_whatever_its_tags_say(stored, source, scale):
    levels = np.arange(256).reshape(16, 16)
    frame = frame_of((levels * scale).astype(np.uint16 if scale > 1 else np.uint8), source, stored)
    content = encoded([frame], "matroska", "ffv1", color_trc=8, color_primaries=9)
    np.testing.assert_array_equal(movie(content, view="levels")[0], np.dstack([levels] * 3))


def test_scaling_a_segmentation_makes_no_new_label_and_a_heavy_crop_is_warned_of():
    warnings = []
    with tempfile.TemporaryFile() as file:
        file.write(encoded([frame_of(quarters(), format="bgr0")], "matroska", "ffv1"))
        file.flush()
        (frame,) = stream_frames(file, 48, 16, 1, fit="levels", warn=warnings.append)
    assert {*map(tuple, frame.reshape(-1, 3))} == {*map(tuple, QUARTERS.reshape(-1, 3))}
    assert ["loses 56% of the picture" in each for each in warnings] == [True]


def test_derived_controls_are_opencvs_with_the_published_presets():
    frame = cv2.GaussianBlur(pixels(1, 480, 64)[0], (5, 5), 1)
    for preset, thresholds in {
        "none": (20, 50),
        "very_low": (20, 50),
        "medium": (100, 200),
        "high": (200, 300),
    }.items():
        edges = cv2.Canny(frame, *thresholds)
        assert edges.any() and not edges.all()
        np.testing.assert_array_equal(derive("edge", preset, frame), np.dstack([edges] * 3))
    # At half of 480 pixels, the filter has a third of the diameter and sigmas that it has at 720.
    half = cv2.bilateralFilter(
        cv2.resize(frame, (240, 32), interpolation=cv2.INTER_AREA), 11, 50, 100 / 3
    )
    tenth = cv2.resize(cv2.resize(half, (480, 64)), (48, 6), interpolation=cv2.INTER_CUBIC)
    expected = cv2.resize(tenth, (480, 64), interpolation=cv2.INTER_CUBIC)
    np.testing.assert_array_equal(derive("blur", "medium", frame), expected)


@pytest.mark.parametrize(
    ("preset", "first", "second"),
    [("very_low", 4, 4), ("low", 1, 4), ("high", 4, 16), ("very_high", 1, 16)],
)
def test_blur_presets_are_nvidias_corrected_ones(preset, first, second):
    frame = pixels(1, 192, 64)[0]
    small = cv2.resize(frame, (192 // first, 64 // first), interpolation=cv2.INTER_AREA)
    scale = 192 / first / 720
    filtered = cv2.bilateralFilter(small, round(30 * scale) | 1, 150 * scale, 100 * scale)
    size, cubic = (192 // second, 64 // second), {"interpolation": cv2.INTER_CUBIC}
    coarse = cv2.resize(cv2.resize(filtered, (192, 64)), size, **cubic)
    np.testing.assert_array_equal(
        derive("blur", preset, frame), cv2.resize(coarse, (192, 64), **cubic)
    )
