"""Checks that a server's clips follow their prompts, controls and actions, from pixels alone."""

import argparse
import random
import tempfile
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from numpy.typing import NDArray

from reelq.client import Client
from reelq.media.mp4 import Mp4Writer

from .painter import SCENES, Painter
from .scenes import (
    BACKGROUNDS,
    COLOURS,
    DIRECTIONS,
    DOMAIN,
    FPS,
    FRAMES,
    HELD_OUT,
    PIXELS_AN_ACTION,
    SHAPES,
    SIZE,
    prompt,
)

CHECKS = ("prompts", "controls", "actions", "inferred")
TOLERANCE = 6
"""How many pixels a shape may be off its path in any frame. The shape is 30 to 40 pixels wide."""
ACTION_FRAMES = 17
_ACTING: dict[str, Any] = {"domain_name": DOMAIN, "size": "256p", "fps": FPS}


class Scene(NamedTuple):
    """What a prompt asks for."""

    colour: str
    shape: str
    direction: str
    background: str | None


class Track(NamedTuple):
    """The shape that a clip shows."""

    colour: str
    centres: NDArray[np.float64]
    """Its x and y in each frame."""


class WanderingClip(NamedTuple):
    """A drawn clip, with the truth about its shape."""

    frames: NDArray[np.uint8]
    colour: str
    shape: str
    path: NDArray[np.float64]
    actions: list[list[float]]


def scenes(count: int) -> list[Scene]:
    """Return the scenes that training left out, on every background, and then random others."""
    unseen = [Scene(*subject, background) for background in BACKGROUNDS for subject in HELD_OUT]
    every = map(Scene._make, product(COLOURS, SHAPES, DIRECTIONS, BACKGROUNDS))
    others = [scene for scene in every if scene not in unseen]
    return [*unseen, *random.Random(0).sample(others, len(others))][:count]


def read_frames(path: Path) -> NDArray[np.uint8]:
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def track(frames: NDArray[np.uint8]) -> Track | None:
    """Find the shape in each frame, or return None if the clip shows no such shape."""
    # Backgrounds vary only from top to bottom, and the shape never covers most of a row.
    background = np.median(frames, axis=(0, 2), keepdims=True)
    shape = np.linalg.norm(frames - background, axis=-1) > 50
    share = shape.mean(axis=(1, 2))
    if share.min() < 0.02 or share.max() > 0.15:
        return None
    centres = np.array([np.argwhere(mask).mean(axis=0)[::-1] for mask in shape])
    seen = np.median(frames[shape], axis=0)
    colour = min(COLOURS, key=lambda name: np.linalg.norm(seen - COLOURS[name]))
    return Track(colour, centres) if np.linalg.norm(seen - COLOURS[colour]) < 60 else None


def observe(frames: NDArray[np.uint8]) -> tuple[str, str] | None:
    """Return the colour and direction of a shape that crosses the picture, if there is one."""
    found = track(frames)
    if found is None:
        return None
    colour, centres = found
    travel = centres[-1] - centres[0]
    direction = max(DIRECTIONS, key=lambda name: travel @ DIRECTIONS[name])
    along = travel @ DIRECTIONS[direction]
    straight = along > frames.shape[1] / 4 and along > 0.9 * np.linalg.norm(travel)
    return (colour, direction) if straight else None


def distance(path: NDArray[np.float64], other: NDArray[np.float64]) -> float:
    """Return how far apart two paths get, in pixels."""
    return float(np.linalg.norm(path - other, axis=1).max())


class Checker:
    """The checks. Each makes case `number` on the server, and returns what went wrong, if
    anything."""

    def __init__(self, client: Client, folder: Path, speedup: str | None = None) -> None:
        self._client, self._folder = client, folder
        self._fields: dict[str, Any] = {"speedup": speedup} if speedup else {}

    def prompts(self, number: int) -> str | None:
        """Check that a clip has the colour and direction that its prompt names."""
        scene = scenes(number + 1)[number]
        seen = observe(self._render(prompt(*scene), seed=number))
        return None if seen == (scene.colour, scene.direction) else f"{prompt(*scene)}: saw {seen}"

    def controls(self, number: int) -> str | None:
        """Check that a clip takes its path from the edges, and its colour from the prompt."""
        source = wandering_clip(number)
        colour, _, _, background = scenes(number + 1)[number]
        text = f"a {colour} {source.shape}" + (f" on {background}" if background else "")
        fields = {"input": self._upload(source.frames), "controls": {"edge": {}}}
        return fault_of(self._render(text, seed=number, **fields), colour, source.path)

    def actions(self, number: int) -> str | None:
        """Check that a clip follows the actions that it is given."""
        source = wandering_clip(number, ACTION_FRAMES)
        fields = _ACTING | {"input": self._upload(source.frames[:1]), "action": source.actions}
        frames = self._render(" ", action_mode="forward_dynamics", seed=number, **fields)
        return fault_of(frames, source.colour, source.path)

    def inferred(self, number: int) -> str | None:
        """Check that the actions which are read back from a clip add up to its path."""
        source = wandering_clip(number, ACTION_FRAMES)
        video = self._upload(source.frames)
        job = self._client.submit(
            " ", input=video, action_mode="inverse_dynamics", seed=number, **_ACTING, **self._fields
        )
        moved = PIXELS_AN_ACTION * np.cumsum(self._client.actions(job).data, axis=0)
        return _too_far(distance(source.path[0] + moved, source.path[1:]))

    def _upload(self, frames: NDArray[np.uint8]) -> str:
        path = self._folder / "input.mp4"
        with Mp4Writer(path, SIZE, SIZE, FPS) as writer:
            writer.write(frames)
        return self._client.upload(path)

    def _render(self, text: str, **fields: Any) -> NDArray[np.uint8]:
        job = self._client.submit(text, **fields, **self._fields)
        return read_frames(self._client.download(job, self._folder / "clip.mp4"))


def wandering_clip(number: int, length: int = FRAMES) -> WanderingClip:
    """Draw a clip whose shape gets so far from its start that standing still cannot pass."""
    torch.manual_seed(10_000 + number)
    while True:
        clips = Painter(torch.device("cpu")).draw(1, wandering=True)
        frames = clips.frames[0, :length].numpy()
        found = track(frames)
        if found and distance(found.centres, found.centres[:1]) > 3 * TOLERANCE:
            shape, actions = SCENES[clips.scenes[0]][1], clips.actions[0].T[: length - 1]
            return WanderingClip(frames, found.colour, shape, found.centres, actions.tolist())


def fault_of(frames: NDArray[np.uint8], colour: str, path: NDArray[np.float64]) -> str | None:
    """Return how the clip fails to show a shape of that colour on that path, if it does fail."""
    found = track(frames)
    if found is None or found.colour != colour:
        return f"saw {found.colour if found else 'no'} shape, not a {colour} one"
    return _too_far(distance(found.centres, path))


def _too_far(pixels: float) -> str | None:
    return f"{pixels:.1f} pixels off its path" if pixels > TOLERANCE else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="a server that runs the model (default: REELQ_URL)")
    parser.add_argument("--count", type=int, default=100, help="how many cases of each check")
    parser.add_argument("--only", choices=CHECKS, action="append", help="run only this check")
    parser.add_argument("--speedup", help="the approximations to use, such as fast")
    arguments = parser.parse_args()
    failed = False
    with Client(arguments.url) as client, tempfile.TemporaryDirectory() as folder:
        checker = Checker(client, Path(folder), arguments.speedup)
        for name in arguments.only or CHECKS:
            check = getattr(checker, name)
            right = 0
            for number in range(arguments.count):
                if fault := check(number):
                    print(f"{name} {number}: {fault}")
                else:
                    right += 1
            print(f"{name}: {right} of {arguments.count} right", flush=True)
            if right < 0.9 * arguments.count:
                failed = True
    raise SystemExit(1 if failed else 0)


if __name__ == "__main__":
    main()
