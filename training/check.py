"""Checks that a server's clips have the colour and direction asked for, from their pixels alone."""

import argparse
import random
import tempfile
from itertools import product
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

from reelq.client import Client

from .scenes import BACKGROUNDS, COLOURS, DIRECTIONS, HELD_OUT, SHAPES, prompt

Scene = tuple[str, str, str, str | None]


def scenes(count: int) -> list[Scene]:
    """First the combinations that training left out, on every background, then random others."""
    unseen = [(*each, background) for background in BACKGROUNDS for each in HELD_OUT]
    others = [
        each for each in product(COLOURS, SHAPES, DIRECTIONS, BACKGROUNDS) if each not in unseen
    ]
    return [*unseen, *random.Random(0).sample(others, len(others))][:count]


def read_frames(path: Path) -> NDArray[np.uint8]:
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def observe(frames: NDArray[np.uint8]) -> tuple[str, str] | None:
    """The colour and direction of the moving shape, or None if the clip shows no such shape."""
    # Backgrounds vary only from top to bottom, and the shape never covers most of a row.
    background = np.median(frames, axis=(0, 2), keepdims=True)
    shape = np.linalg.norm(frames - background, axis=-1) > 50
    share = shape.mean(axis=(1, 2))
    if share.min() < 0.02 or share.max() > 0.15:
        return None
    centres = np.array([np.argwhere(each).mean(axis=0)[::-1] for each in shape])
    travel, seen = centres[-1] - centres[0], np.median(frames[shape], axis=0)
    colour = min(COLOURS, key=lambda name: np.linalg.norm(seen - COLOURS[name]))
    direction = max(DIRECTIONS, key=lambda name: travel @ DIRECTIONS[name])
    along = travel @ DIRECTIONS[direction]
    straight = along > frames.shape[1] / 4 and along > 0.9 * np.linalg.norm(travel)
    return (colour, direction) if straight and np.linalg.norm(seen - COLOURS[colour]) < 60 else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="a server that runs the model (default: REELQ_URL)")
    parser.add_argument("--count", type=int, default=100, help="how many prompts to submit")
    arguments = parser.parse_args()
    asked, right = scenes(arguments.count), []
    with Client(arguments.url) as client, tempfile.TemporaryDirectory() as folder:
        jobs = [client.submit(prompt(*scene), seed=seed) for seed, scene in enumerate(asked)]
        for scene, job in zip(asked, jobs, strict=True):
            seen = observe(read_frames(client.download(client.wait(job), Path(folder, "clip.mp4"))))
            if seen == (scene[0], scene[2]):
                right.append(scene)
            else:
                print(f"{prompt(*scene)}: saw {seen}")
    unseen = [sum(scene[:3] in HELD_OUT for scene in each) for each in (right, asked)]
    print(f"{len(right)} of {len(asked)} right; {unseen[0]} of {unseen[1]} that training left out")
    raise SystemExit(len(right) < 0.9 * len(asked))


if __name__ == "__main__":
    main()
