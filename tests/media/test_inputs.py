"""Decoding runs in this process where the child's limits do not matter, which is quicker."""

import io
import struct
import tempfile
import zlib
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image, ImageCms

from reelq.media import inputs
from reelq.media.inputs import BadInput, Probe, probe, read_frames
from reelq.media.movies import read_movie
from reelq.media.mp4 import Mp4Writer
from reelq.media.stills import read_still
from support.samples import (
    QUARTERS,
    corners,
    counting,
    image,
    png_chunk,
    quarters,
    video,
    with_matrix,
)

UPRIGHT = Image.fromarray(quarters())


def on_disk(content):
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(content)
    file.flush()
    return file


def still(content):
    return np.asarray(read_still(io.BytesIO(content)))


def movie(content, count=1, from_end=False):
    return np.stack([*read_movie(io.BytesIO(content), count, from_end=from_end)])


def assert_upright(frame, tolerance=6):
    assert frame.shape == (48, 64, 3)
    assert np.abs(corners(frame) - QUARTERS).max() <= tolerance


def raw_png(width, height, depth, colour_type, rows):
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in rows), 1)
    chunks = (b"IHDR", header), (b"IDAT", data), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*each) for each in chunks)


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
STILLS = {
    **{name: image(format=name) for name in ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")},
    "progressive": image(format="JPEG", progressive=True),
    "CMYK": image(UPRIGHT.convert("CMYK"), "JPEG"),
    "palette": image(UPRIGHT.quantize(4)),
    "opaque alpha": image(UPRIGHT.convert("RGBA")),
    "16-bit": raw_png(64, 48, 16, 2, [row.repeat(2).tobytes() for row in quarters()]),
    "profile": image(icc_profile=SRGB),
    "broken profile": image(icc_profile=b"not a profile"),
    "animated": image(format="GIF", save_all=True, append_images=[UPRIGHT.rotate(180)]),
    "two-picture JPEG": image(format="MPO", save_all=True, append_images=[UPRIGHT.rotate(180)]),
}


@pytest.mark.parametrize("name", STILLS)
def test_every_kind_of_image_gives_the_same_picture(name):
    assert_upright(still(STILLS[name]))


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, np.fliplr(quarters())), (3, np.rot90(quarters(), 2)), (6, np.rot90(quarters()))],
)
def test_exif_orientation_is_applied(orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert_upright(still(image(np.ascontiguousarray(stored), "JPEG", exif=exif)))


@pytest.mark.parametrize("grey", [np.uint8(100), np.uint16(100 * 257)])
def test_greys_keep_their_level_at_any_depth(grey):
    assert np.unique(still(image(np.full((8, 8), grey)))).tolist() == [100]


def test_transparency_shows_white_and_not_the_colour_beneath():
    pixels = np.array([[[255, 0, 0, 0], [0, 0, 0, 128], [0, 0, 255, 255]]], np.uint8)
    assert still(image(pixels)).tolist() == [[[255] * 3, [127] * 3, [0, 0, 255]]]
    assert still(image(Image.new("P", (1, 1)), transparency=0)).tolist() == [[[255] * 3]]


def test_an_image_is_cropped_and_never_stretched():
    wide = np.zeros((100, 300, 3), np.uint8)
    wide[25:75, 125:175] = 255
    (frame,) = read_frames(on_disk(image(wide)), 64, 32, 1)
    white = frame[..., 0] > 127
    assert (white.any(0).sum(), white.any(1).sum()) == (16, 16)
    assert white[8:24, 24:40].all()


def ten_bits(stream):
    stream.pix_fmt = "yuv420p10le"


def wide_pixels(stream):
    stream.codec_context.sample_aspect_ratio = Fraction(2)


MOVIES = {
    "MP4": video,
    "MOV": lambda: video(format="mov", rate=Fraction(30000, 1001)),
    "WebM": lambda: video(format="webm", codec="libvpx-vp9", rate=120),
    "live WebM": lambda: video(format="webm", codec="libvpx", live="1"),
    "MKV": lambda: video(format="matroska", rate=1),
    "AVI": lambda: video(format="avi", codec="mpeg4"),
    "fragmented": lambda: video(movflags="frag_keyframe+empty_moov"),
    "10-bit HEVC": lambda: video(codec="libx265", prepare=ten_bits),
    "anamorphic": lambda: video([quarters(32, 48)] * 8, prepare=wide_pixels),
    "portrait": lambda: with_matrix(video([np.rot90(quarters())] * 8), 0, 1, -1, 0),
    "other portrait": lambda: with_matrix(video([np.rot90(quarters(), -1)] * 8), 0, -1, 1, 0),
    "upside down": lambda: with_matrix(video([np.rot90(quarters(), 2)] * 8), -1, 0, 0, -1),
    "mirrored": lambda: with_matrix(video([np.fliplr(quarters())] * 8), -1, 0, 0, 1),
}


@pytest.mark.parametrize("name", MOVIES)
def test_every_kind_of_video_gives_the_same_picture(name):
    content = MOVIES[name]()
    assert_upright(movie(content)[0])
    assert_upright(movie(content, from_end=True)[0])


@pytest.mark.parametrize("lossless", [False, True])
def test_our_own_clips_come_back_in_their_colours(lossless, tmp_path):
    with Mp4Writer(tmp_path / "clip.mp4", 64, 48, 24, lossless=lossless) as writer:
        writer.write(np.stack([quarters()] * 5))
    assert_upright(movie((tmp_path / "clip.mp4").read_bytes())[0], 0 if lossless else 3)


@pytest.mark.parametrize(("format", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9")])
def test_frames_come_from_either_end_in_order(format, codec):
    def numbers(count, keep):
        return (read_frames(file, 32, 32, count, keep).mean((1, 2, 3)) / 4).round().tolist()

    file = on_disk(video(counting(61), format, codec))
    assert numbers(5, "first") == [0, 1, 2, 3, 4]
    assert numbers(5, "last") == [56, 57, 58, 59, 60]
    assert numbers(65, "last") == list(range(61))


def test_a_probe_gives_the_size_as_shown():
    assert probe(on_disk(image())) == Probe("image", 64, 48)
    assert probe(on_disk(MOVIES["portrait"]())) == Probe("video", 64, 48)


def noisy(**options):
    return video(
        list(np.random.default_rng(0).integers(0, 256, (40, 48, 64, 3), np.uint8)), **options
    )


def half(content):
    return content[: len(content) // 2]


def sound_only():
    return (
        b"RIFF$\0\0\0WAVEfmt "
        + struct.pack("<IHHIIHH", 16, 1, 1, 8000, 8000, 1, 8)
        + b"data\0\0\0\0"
    )


REFUSED = {
    "text": (lambda: b"not a picture", "no image or video"),
    "sound": (sound_only, "no image or video"),
    "half a JPEG": (lambda: image(format="JPEG")[:-150], "damaged"),
    "half a PNG": (lambda: half(image()), "damaged"),
    "half an MP4": (lambda: half(noisy()), "cut short"),
    "half a fragmented MP4": (
        lambda: half(noisy(movflags="frag_keyframe+empty_moov")),
        "cut short",
    ),
    "half an MKV": (lambda: half(noisy(format="matroska")), "cut short"),
    "bomb": (lambda: raw_png(20_000, 20_000, 1, 0, [bytes(2500)] * 20_000), "20000x20000"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_with_its_cause(name):
    make, cause = REFUSED[name]
    with pytest.raises(BadInput, match=cause):
        probe(on_disk(make()))


def test_a_playlist_is_refused_and_not_followed(receiver, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp4").write_bytes(video())
    hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{receiver.url}/a.ts\n#EXT-X-ENDLIST\n"
    for playlist in (hls, "ffconcat version 1.0\nfile other.mp4\n"):
        with pytest.raises(BadInput, match="no image or video"):
            probe(on_disk(playlist.encode()))
    assert receiver.received == []


def test_the_child_is_held_to_its_time(monkeypatch):
    monkeypatch.setattr(inputs, "PROBE_SECONDS", 0)
    with pytest.raises(BadInput, match="takes over 0 s"):
        probe(on_disk(image()))


def test_the_child_is_held_to_its_memory():
    with pytest.raises(BadInput, match="takes over 4 GiB"):
        read_frames(on_disk(image()), 1, 1 << 30, 1)
