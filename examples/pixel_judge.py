"""A stand-in for a vision model, which judges the clips of `demo` by their pixels.

    python pixel_judge.py [PORT]

It answers as an OpenAI-compatible endpoint at http://127.0.0.1:8100/v1. Whatever the question, its
probability of yes says how well the shape has the colour and the direction that the prompt names.
"""

import base64
import io
import json
import math
import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from numpy.typing import NDArray
from PIL import Image

COLORS = {
    "red": (232, 48, 48),
    "green": (40, 208, 72),
    "blue": (48, 96, 248),
    "yellow": (252, 220, 24),
}
DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}


def score_of(text: str, frames: NDArray[np.float64]) -> float:
    """Score how far the shape of the prompt's colour travels, and how steady its size is."""
    color = re.search(rf"\b({'|'.join(COLORS)})\b", text)
    way = re.search(rf"\b({'|'.join(DIRECTIONS)})\b", text)
    if not (color and way):
        return 0
    masks = np.linalg.norm(frames - COLORS[color[1]], axis=-1) < 70
    areas = masks.mean(axis=(1, 2))
    if areas.min() == 0:
        return 0
    first, last = (np.argwhere(mask).mean(axis=0) / mask.shape for mask in masks[[0, -1]])
    travel = np.clip((last - first) @ DIRECTIONS[way[1]] / 0.4, 0, 1)
    steadiness = areas.min() / areas.max()
    return float(travel * steadiness)


def choice_for(score: float) -> dict[str, object]:
    """Answer yes or no, with `score` as the probability of yes."""
    odds = sorted([(score, "Yes"), (1 - score, "No")], reverse=True)
    tokens = [{"token": word, "logprob": math.log(max(p, 1e-9))} for p, word in odds]
    return {
        "message": {"role": "assistant", "content": tokens[0]["token"]},
        "logprobs": {"content": [tokens[0] | {"top_logprobs": tokens}]},
    }


class Judge(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        *pictures, text = request["messages"][0]["content"]
        urls = [picture["image_url"]["url"] for picture in pictures]
        files = (base64.b64decode(url.partition(",")[2]) for url in urls)
        frames = np.array([Image.open(io.BytesIO(file)) for file in files], float)
        if "the source video is on the left" in text["text"]:
            frames = frames[:, :, frames.shape[2] // 2 :]
        choice = choice_for(score_of(text["text"], frames))
        body = json.dumps({"model": "pixel-judge", "choices": [choice]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments: object) -> None:
        pass


if __name__ == "__main__":
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 8100
    ThreadingHTTPServer(("127.0.0.1", port), Judge).serve_forever()
