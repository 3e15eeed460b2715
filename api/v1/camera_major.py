"""Joins a job's cameras into the one video that vLLM-Omni's clients expect."""

import tempfile
from pathlib import Path
from typing import BinaryIO

from ...jobs.service import JobService
from ...spec.job import Job, camera_artifact
from .calls import open_clip


def open_camera_major(service: JobService, job: Job) -> BinaryIO:
    """Return a temporary MP4 with all frames of the first camera, then the second's, and so on.

    All cameras were encoded alike, so their packets are copied and the pixels stay as they are.
    """
    import av  # FFmpeg is slow to load.

    options = {"movflags": "+faststart", "fflags": "+bitexact"}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cameras.mp4")
        with av.open(path, "w", container_options=options) as joined:
            track, end = None, 0
            for camera in job.views:
                artifact = camera_artifact(camera)
                with open_clip(service, job, artifact) as file, av.open(file, "r") as clip:
                    source, start = clip.streams.video[0], end
                    track = track or joined.add_stream_from_template(source)
                    for packet in clip.demux(source):
                        if packet.pts is None or packet.dts is None:  # It only marks the end.
                            continue
                        packet.pts += start
                        packet.dts += start
                        end += packet.duration or 0
                        packet.stream = track
                        joined.mux(packet)
        return path.open("rb")  # An open file outlives its folder.
