"""Images and videos of our own, in the forms that people have them."""

import io
import struct
import zipfile
import zlib

import av
import numpy as np
from PIL import Image

QUARTERS = np.array([[[220, 30, 30], [30, 200, 30]], [[30, 30, 220], [230, 230, 40]]], np.uint8)


def quarters(width=64, height=48):
    """Four colours, so that any turn or mirroring shows."""
    return QUARTERS.repeat(height // 2, axis=0).repeat(width // 2, axis=1)


def corners(frame):
    """The colour in the middle of each quarter."""
    height, width, _ = frame.shape
    return frame[height // 4 :: height // 2, width // 4 :: width // 2].astype(int)


def counting(count, width=64, height=48):
    """Grey frames, each 4 levels brighter than the last."""
    return [np.full((height, width, 3), 4 * number, np.uint8) for number in range(count)]


def image(pixels=None, format="PNG", **options):
    picture = quarters() if pixels is None else pixels
    if isinstance(picture, np.ndarray):
        picture = Image.fromarray(picture)
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def video(frames=None, format="mp4", codec="libx264", rate=24, prepare=None, **options):
    """`prepare(stream)` may change the stream before it is written."""
    frames = [quarters()] * 8 if frames is None else frames
    file = io.BytesIO()
    with av.open(file, "w", format, container_options=options) as container:
        stream = container.add_stream(codec, rate, {"crf": "12", "g": "10"})
        stream.height, stream.width, _ = frames[0].shape
        stream.pix_fmt = "yuv420p"
        if prepare:
            prepare(stream)
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def with_matrix(mp4, a, b, c, d):
    """Sets the track's display matrix, as a phone does that is held another way."""
    start = mp4.index(b"tkhd") + 44
    matrix = struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)
    return mp4[:start] + matrix + mp4[start + 36 :]


def frames_of(mp4):
    with av.open(io.BytesIO(mp4)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def sound_of(mp4):
    """`[speakers, samples]`, or None for a silent clip."""
    with av.open(io.BytesIO(mp4)) as container:
        if not container.streams.audio:
            return None
        assert container.streams.audio[0].codec_context.name == "aac"
        return np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], axis=1)


def npy(values):
    file = io.BytesIO()
    np.save(file, values)
    return file.getvalue()


def zipped(files):
    """A ZIP of these names and contents."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def numbered(contents, suffix="png"):
    """A ZIP of frames whose names sort in another order as text than as numbers."""
    return zipped({f"frame{8 + at}.{suffix}": content for at, content in enumerate(contents)})


def lossless(frames, stored="bgr0", given="rgb24", rate=10):
    """An FFV1 video, which keeps every bit of its frames."""
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        stream = container.add_stream("ffv1", rate)
        (stream.height, stream.width), stream.pix_fmt = frames[0].shape[:2], stored
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, given)))
        container.mux(stream.encode(None))
    return file.getvalue()
