"""Draws images/speed.svg from the results beside this file."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).parent
PUBLISHED = {
    "vLLM-Omni, as published": (6.97, 58.17, 202.29),
    "SGLang, as published": (6.46, 55.05, 195.89),
}
NIM = (3.34, 24.7, 86.2)


def main() -> None:
    engine, jobs = (
        json.loads((HERE / f"{n}.json").read_text())["runs"] for n in ("engine", "jobs")
    )
    rows = {"diffusers": [run["diffusers"]["total_seconds"] for run in engine], **PUBLISHED}
    for name, speedup in (("reelq, exact", "none"), ("reelq, fp8", "fp8")):
        rows[name] = [run["prompt_to_frames_seconds"] for run in jobs if run["speedup"] == speedup]
    rows["NVIDIA NIM, approximate, as published"] = NIM
    fast = json.loads((HERE / "speedups.json").read_text())["measured"]["runs"]
    rows["reelq, fast, 17 steps computed"] = [
        run["prompt_to_frames_seconds"] for run in fast if run["speedup"] == "fast"
    ]

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "reelq", "font.size": 10})
    figure, panels = plt.subplots(1, 3, figsize=(9, 3), sharey=True, layout="constrained")
    colours = ["#b4b9c4"] * 3 + ["#2f5fe0", "#9db5f3", "#b4b9c4", "#9db5f3"]
    for index, (panel, size) in enumerate(zip(panels, ("256p", "480p", "720p"), strict=True)):
        bars = panel.barh(list(rows), [row[index] for row in rows.values()], color=colours)
        panel.bar_label(bars, fmt="%.1f s", padding=3)
        panel.set_title(size, loc="left")
        panel.set(xticks=[], xmargin=0.25, frame_on=False)
        panel.tick_params(length=0)
    panels[0].invert_yaxis()
    figure.savefig(HERE.parent / "images/speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
