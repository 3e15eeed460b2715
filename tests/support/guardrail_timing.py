"""Writes guardrail models for timing into a folder, and prints the detector's own GPU time.

The face detector is the real RetinaFace with random weights, and each word list has 600 entries.
It needs reelq's extra `[guardrails]`. docs/performance/engine.md has the commands.
"""

import random
import shutil
import string
import sys
from pathlib import Path

import guardrail_models
import torch
from retinaface.data import cfg_re50
from retinaface.models.retinaface import RetinaFace

from reelq.bench.timing import Clock
from reelq.engine.graphs import GraphRecorder

SIZES, FRAMES = ((320, 192), (832, 480), (1280, 720)), 189
folder, draw = Path(sys.argv[1]), random.Random(0)


def entry():
    words = (draw.choices(string.ascii_lowercase, k=draw.randint(5, 9)) for _ in "abc")
    return " ".join([*map("".join, words)][: draw.randint(1, 3)])


guardrail_models.install(folder)
shutil.rmtree(folder / "modules/retinaface")
models = guardrail_models.snapshot(folder, "nvidia/Cosmos-1.0-Guardrail")
for kind in "custom", "exact_match":
    (models / "blocklist" / kind / "words").write_text("\n".join(entry() for _ in range(600)))

torch.manual_seed(0)
net = RetinaFace(cfg_re50 | {"pretrain": False}, "test").eval().requires_grad_(False)
for parameter in net.ClassHead.parameters():  # Otherwise it would find thousands of faces.
    parameter.zero_()
torch.save(net.state_dict(), models / "face_blur_filter/Resnet50_Final.pth")

if torch.cuda.is_available():
    gpu = torch.device("cuda", 0)
    torch.backends.cudnn.allow_tf32 = False  # A rank has the same setting.
    net.to(gpu)
    for width, height in SIZES:
        frame = 64 * torch.randn(1, 3, height, width, device=gpu)
        net(frame)
        # Replays follow each other with no gap, so none of this time is the host's.
        replay = GraphRecorder(gpu).record(lambda inputs: net(*inputs), [frame])
        clock = Clock(gpu)
        for _ in range(FRAMES):
            replay([frame])
        print(f"{width}x{height}: {clock.lap():.2f} s for {FRAMES} frames")
