import numpy as np
import pytest
from PIL import Image

from reelq.media import gate
from reelq.media.gate import EarlyDecoder, InvalidClip, check_clip
from reelq.media.mp4 import Mp4Writer, Sound

WIDTH, HEIGHT, FRAMES = 320, 192, 25


def scene(low, high):
    """A still, textured picture, repeated."""
    coarse = np.random.default_rng(0).integers(0, 256, (17, 27, 3), dtype=np.uint8)
    picture = np.asarray(Image.fromarray(coarse).resize((WIDTH, HEIGHT), Image.BICUBIC))
    return np.stack([low + picture / 255 * (high - low)] * FRAMES)


def flat(colour):
    return np.full((FRAMES, HEIGHT, WIDTH, 3), colour, float)


def with_grain(frames, sigma):
    return frames + np.random.default_rng(1).normal(0, sigma, frames.shape)


def with_object(frames, size, colour):
    for n, frame in enumerate(frames):
        frame[50 : 50 + size, 3 * n : 3 * n + size] = colour
    return frames


def panning(frames):
    return np.stack([np.roll(frame, n, axis=1) for n, frame in enumerate(frames)])


@pytest.fixture
def encode(tmp_path):
    def encode(frames, **options):
        with Mp4Writer(tmp_path / "clip.mp4", WIDTH, HEIGHT, 24, **options) as writer:
            writer.write(frames.round().clip(0, 255).astype(np.uint8))
        return tmp_path / "clip.mp4"

    return encode


def check(path, **changes):
    expected = {"width": WIDTH, "height": HEIGHT, "num_frames": FRAMES, "fps": 24}
    return check_clip(path, **expected | changes)


LIVELY = {
    "a pan": lambda: panning(scene(0, 255)),
    "four by four pixels moving on a still background": lambda: with_object(scene(0, 255), 4, 255),
    "a small object on a plain background": lambda: with_object(flat(0), 4, 255),
    "a pan at night": lambda: panning(scene(2, 22)),
    "a dim object in a grainy night": lambda: with_grain(with_object(scene(2, 22), 12, 30), 2),
    "an object as bright as its background": lambda: with_object(flat((0, 76, 0)), 8, (255, 0, 0)),
}


@pytest.mark.parametrize("lossless", [False, True])
@pytest.mark.parametrize("name", LIVELY)
def test_real_content_is_not_flagged(encode, name, lossless):
    checks = check(encode(LIVELY[name](), lossless=lossless))
    assert (checks["blank"], checks["frozen"]) == (False, False), checks


@pytest.mark.parametrize("sigma", [0, 2, 6])
@pytest.mark.parametrize("crf", [18, 28, 40, 51])
def test_a_still_picture_is_frozen_whatever_the_noise(encode, crf, sigma):
    checks = check(encode(with_grain(scene(0, 255), sigma), crf=crf))
    assert (checks["blank"], checks["frozen"]) == (False, True), checks


@pytest.mark.parametrize("colour", [0, 255, (20, 200, 90)])
def test_one_colour_is_blank_even_with_grain(encode, colour):
    assert check(encode(with_grain(flat(colour), 2)))["blank"]


def test_a_single_frame_is_not_frozen(encode):
    assert not check(encode(scene(0, 255)[:1]), num_frames=1)["frozen"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": 336}, "is 320x192, not 336x192"),
        ({"num_frames": 29}, "has 25 frames, not 29"),
        ({"fps": 23.976}, "runs at 24 fps, not 23.976"),
    ],
)
def test_a_misshapen_clip_fails(encode, changes, message):
    with pytest.raises(InvalidClip, match=message):
        check(encode(scene(0, 255)), **changes)


DAMAGE = {
    "empty": lambda data: b"",
    "not a video": lambda data: b"<html>Bad gateway</html>",
    "cut in the index": lambda data: data[:200],
    "cut in half": lambda data: data[: len(data) // 2],
    "the last byte missing": lambda data: data[:-1],
    "a hole": lambda data: data[:5000] + bytes(2000) + data[7000:],
}


@pytest.mark.parametrize("decoded_early", [False, True])
@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_clip_fails(encode, name, decoded_early):
    early = EarlyDecoder(WIDTH, HEIGHT)
    path = encode(panning(scene(0, 255)), on_packet=early.add)
    path.write_bytes(DAMAGE[name](path.read_bytes()))
    with pytest.raises(InvalidClip):
        check(path, early=early if decoded_early else None)


@pytest.mark.parametrize(
    "options",
    [{}, {"crf": 51}, {"lossless": True}, {"sound": Sound(np.zeros((2, 48000), "f4"), 48000)}],
)
def test_a_clip_that_was_decoded_early_gets_the_same_checks_without_a_second_decode(
    encode, monkeypatch, options
):
    early = EarlyDecoder(WIDTH, HEIGHT)
    path = encode(with_object(scene(0, 255), 12, 255), on_packet=early.add, **options)
    checks = check(path)
    monkeypatch.delattr(gate, "_decode")
    assert check(path, early=early) == checks


def test_the_verdict_is_on_the_file_and_not_on_what_was_encoded(encode):
    early = EarlyDecoder(WIDTH, HEIGHT)
    encode(panning(scene(0, 255)), on_packet=early.add)
    assert check(encode(flat(0)), early=early)["blank"]


def test_a_clip_that_fails_to_decode_early_is_reported_by_the_gate(encode):
    early = EarlyDecoder(336, HEIGHT)
    with pytest.raises(InvalidClip, match="is 320x192, not 336x192"):
        check(encode(scene(0, 255), on_packet=early.add), width=336, early=early)


@pytest.mark.slow
def test_decoding_early_changes_no_verdict_on_a_damaged_index(tmp_path):
    def verdict(early):
        try:
            return check_clip(path, 32, 32, 5, 24, early)
        except Exception as error:
            return repr(error)

    path, packets, verdicts = tmp_path / "clip.mp4", [], []
    with Mp4Writer(path, 32, 32, 24, on_packet=packets.append) as writer:
        writer.write(np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8))
    intact = path.read_bytes()
    for place in range(intact.index(b"trak"), intact.index(b"udta")):
        path.write_bytes(intact[:place] + bytes([intact[place] ^ 2]) + intact[place + 1 :])
        early = EarlyDecoder(32, 32)
        for packet in packets:
            early.add(packet)
        verdicts.append(verdict(None))
        assert verdict(early) == verdicts[-1], place
    assert sum("Clip" in str(found) for found in verdicts) > 50
