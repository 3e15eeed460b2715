import os
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest

from reelq.media.gate import InvalidClip, check_clip, check_sound
from reelq.media.mp4 import Mp4Writer, Sound

NOISE = np.random.default_rng(0).integers(0, 256, (21, 48, 80, 3), dtype=np.uint8)


def write(path, frames, fps=24, chunk=4, **options):
    with Mp4Writer(path, frames.shape[2], frames.shape[1], fps, **options) as writer:
        for start in range(0, len(frames), chunk):
            writer.write(frames[start : start + chunk])
    return path


def test_lossless_decodes_to_the_exact_pixels_though_the_buffer_is_reused(tmp_path):
    buffer = np.empty_like(NOISE[:3])
    with Mp4Writer(tmp_path / "a.mp4", 80, 48, 24, lossless=True) as writer:
        for chunk in np.split(NOISE, 7):
            buffer[:] = chunk
            writer.write(buffer)
    with av.open(tmp_path / "a.mp4") as container:
        decoded = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert np.array_equal(decoded, NOISE)


@pytest.mark.parametrize(
    ("rgb", "yuv"),
    [
        ((255, 0, 0), (63, 102, 240)),
        ((0, 255, 0), (173, 42, 26)),
        ((0, 0, 255), (32, 240, 118)),
        ((255, 255, 255), (235, 128, 128)),
        ((0, 0, 0), (16, 128, 128)),
    ],
)
def test_colours_take_their_bt709_values(tmp_path, rgb, yuv):
    path = write(tmp_path / "a.mp4", np.full((1, 32, 32, 3), rgb, np.uint8), crf=1)
    with av.open(path) as container:
        planes = next(container.decode(video=0)).to_ndarray(format="yuv444p")
    assert tuple(planes[:, 16, 16]) == yuv


def test_the_file_is_tagged_bt709_yuv420p_with_its_index_first(tmp_path):
    path = write(tmp_path / "a.mp4", NOISE)
    with av.open(path) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        tags = (codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range)
    assert tags == (1, 1, 1, 1)
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")


@pytest.mark.parametrize("rate", ["1", "25/2", "2997/100", "30000/1001", "2997/125", "60", "120"])
@pytest.mark.parametrize("count", [1, 5, 21])
def test_any_rate_is_stored_exactly(tmp_path, rate, count):
    rate = Fraction(rate)
    path = write(tmp_path / "a.mp4", NOISE[:count], float(rate))
    with av.open(path) as container:
        times = [frame.pts * frame.time_base for frame in container.decode(video=0)]
    assert times == [n / rate for n in range(count)]
    checks = check_clip(path, 80, 48, count, float(rate))
    assert checks["duration"] == pytest.approx(float(count / rate), abs=1e-3)


def test_a_higher_crf_gives_a_smaller_file(tmp_path):
    sizes = [write(tmp_path / "a.mp4", NOISE, crf=crf).stat().st_size for crf in (0, 18, 51)]
    assert sizes[0] > sizes[1] > sizes[2]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot choose cores here")
def test_bytes_depend_on_neither_chunking_nor_core_count(tmp_path):
    frames = np.tile(NOISE, (1, 8, 4, 1))  # Tall enough for x264 to use many threads.
    np.save(tmp_path / "frames.npy", frames)
    on_one_core = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import numpy
from reelq.media.gate import InvalidClip, check_sound
from reelq.media.mp4 import Mp4Writer, Sound
with Mp4Writer("one.mp4", 320, 384, 24) as writer:
    writer.write(numpy.load("frames.npy"))
"""
    subprocess.run([sys.executable, "-c", on_one_core], cwd=tmp_path, check=True)
    everywhere = write(tmp_path / "all.mp4", frames, chunk=1)
    assert everywhere.read_bytes() == (tmp_path / "one.mp4").read_bytes()


def test_a_failed_write_leaves_no_file(tmp_path):
    with (
        pytest.raises(ValueError, match="expected uint8 frames"),
        Mp4Writer(tmp_path / "a.mp4", 80, 48, 24) as writer,
    ):
        writer.write(np.tile(NOISE, (4, 1, 1, 1)))
        assert (tmp_path / "a.mp4").exists()
        writer.write(NOISE.astype(np.float32))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("fps", "seconds"), [(24, 49 / 24), (29.97, 1.2), (10, 6)])
def test_a_click_is_heard_with_its_flash(tmp_path, fps, seconds):
    path, flash = tmp_path / "clip.mp4", 10
    frames = np.zeros((49, 32, 32, 3), np.uint8)
    frames[flash] = 255
    samples = np.zeros((2, round(seconds * 48000)), np.float32)
    samples[1, round(flash / fps * 48000)] = 1
    with Mp4Writer(path, 32, 32, fps, sound=Sound(samples, 48000)) as writer:
        writer.write(frames[:1]), writer.write(frames[1:])

    with av.open(path) as container:
        sound = container.streams.audio[0]
        assert float(sound.duration * sound.time_base) == pytest.approx(seconds, abs=1e-3)
        decoded = [(frame, frame.to_ndarray()) for frame in container.decode(video=0, audio=0)]
    seen = max((each for each in decoded if each[1].dtype == np.uint8), key=lambda e: e[1].mean())
    heard = max((each for each in decoded if each[1].dtype != np.uint8), key=lambda e: e[1].max())
    speaker, sample = np.unravel_index(heard[1].argmax(), heard[1].shape)
    assert speaker == 1
    assert heard[0].time + sample / 48000 == pytest.approx(seen[0].time, abs=1 / 48000)
    assert check_sound(path, seconds) == {"sound_duration": round(seconds, 6)}
    with pytest.raises(InvalidClip, match="sound lasts"):
        check_sound(path, seconds + 1)
