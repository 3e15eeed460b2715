"""Draws two small recordings that the `demo` model can restyle: python make_recordings.py DIR

DIR/robot is a LeRobot dataset with two cameras. DIR/sim has a simulator's frames, the boxes around
what they show, and runs.csv, which lists both.
"""

import json
import sys
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as arrow
import pyarrow.parquet as parquet
from PIL import Image, ImageDraw

WIDTH, HEIGHT, RADIUS, FPS = 150, 138, 20, 16
# Where the shape starts and ends in each episode, and how many frames that takes.
EPISODES = {
    "a ball moves right": ((35, 60), (115, 60), 25),
    "a square moves down": ((95, 30), (95, 108), 31),
    "a ball moves left": ((120, 90), (30, 90), 40),
}
CAMERAS = ("observation.images.front", "observation.images.side")
FIRST_FILE = "chunk-000/file-000"

Row = dict[str, Any]


def box_around(x: float, y: float) -> list[int]:
    return [round(side) for side in (x - RADIUS, y - RADIUS, x + RADIUS, y + RADIUS)]


def picture(task: str, x: float, y: float) -> Image.Image:
    frame = Image.new("RGB", (WIDTH, HEIGHT), (36, 38, 48))
    pen = ImageDraw.Draw(frame)
    left, top, right, bottom = box_around(x, y)
    draw = pen.ellipse if "ball" in task else pen.rectangle
    draw((left, top, right - 1, bottom - 1), fill=(232, 48, 48))
    return frame


def write_simulation(root: Path) -> None:
    lines = ["id,prompt,input,boxes"]
    for number, (task, (start, end, length)) in enumerate(EPISODES.items()):
        run, path = f"run{number}", np.linspace(start, end, length)
        (root / run / "rgb").mkdir(parents=True)
        for frame, (x, y) in enumerate(path):
            picture(task, x, y).save(root / run / "rgb" / f"{frame}.png")
        (root / run / "boxes.json").write_text(json.dumps([box_around(x, y) for x, y in path]))
        lines.append(f'{run},"{task}, {{look}}",{run}/rgb,{run}/boxes.json')
    (root / "runs.csv").write_text("\n".join(lines) + "\n")


def write_dataset(root: Path) -> None:
    steps: list[Row] = []
    episodes: list[Row] = []
    videos: dict[str, list[Image.Image]] = {camera: [] for camera in CAMERAS}
    for number, (task, (start, end, length)) in enumerate(EPISODES.items()):
        first, path = len(steps), np.linspace(start, end, length)
        for frame, (x, y) in enumerate(path):
            videos[CAMERAS[0]].append(picture(task, x, y))
            videos[CAMERAS[1]].append(picture(task, x, HEIGHT - y))
            steps.append(
                {"observation.state": [x, y], "action": list(path[1] - path[0])}
                | {"timestamp": frame / FPS, "frame_index": frame, "episode_index": number}
                | {"index": first + frame, "task_index": number}
            )
        episode = {"episode_index": number, "tasks": [task], "length": length}
        episode |= {"dataset_from_index": first, "dataset_to_index": len(steps)}
        for part in "data", "meta/episodes", *(f"videos/{camera}" for camera in CAMERAS):
            episode |= {f"{part}/chunk_index": 0, f"{part}/file_index": 0}
        for camera in CAMERAS:
            episode[f"videos/{camera}/from_timestamp"] = first / FPS
            episode[f"videos/{camera}/to_timestamp"] = len(steps) / FPS
        episodes.append(episode)

    pair = arrow.list_(arrow.float32(), 2)
    types = {"observation.state": pair, "action": pair, "timestamp": "float32"}
    types |= dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), "int64")
    tasks = arrow.table({"task_index": range(len(EPISODES)), "task": list(EPISODES)})
    # LeRobot reads the tasks with pandas, and expects their text to be the index.
    columns = [{"name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}]
    as_pandas = {"pandas": json.dumps({"index_columns": ["task"], "columns": columns})}
    for name, table in {
        f"data/{FIRST_FILE}": arrow.Table.from_pylist(steps, arrow.schema(types)),
        f"meta/episodes/{FIRST_FILE}": arrow.Table.from_pylist(episodes),
        "meta/tasks": tasks.replace_schema_metadata(as_pandas),
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        parquet.write_table(table, root / f"{name}.parquet")
    for camera, frames in videos.items():
        write_video(root / f"videos/{camera}/{FIRST_FILE}.mp4", frames)
    write_metadata(root, steps)


def write_video(path: Path, frames: list[Image.Image]) -> None:
    path.parent.mkdir(parents=True)
    with av.open(path, "w") as video:
        stream = video.add_stream("libx264", FPS, {"g": "1"}, width=WIDTH, height=HEIGHT)
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(frame))))
        video.mux(stream.encode())


def write_metadata(root: Path, steps: list[Row]) -> None:
    features: dict[str, Row] = {}
    statistics = {}
    for name in steps[0]:
        values = np.array([step[name] for step in steps]).reshape(len(steps), -1)
        dtype = "int64" if name.endswith("index") else "float32"
        features[name] = {"dtype": dtype, "shape": values.shape[1:], "names": None}
        figures = {key: getattr(values, key)(0).tolist() for key in ("min", "max", "mean", "std")}
        statistics[name] = figures | {"count": [len(steps)]}
    for camera in CAMERAS:
        axes = ["height", "width", "channels"]
        features[camera] = {"dtype": "video", "shape": [HEIGHT, WIDTH, 3], "names": axes}
    file = "chunk-{chunk_index:03d}/file-{file_index:03d}"
    info = {"codebase_version": "v3.0", "robot_type": "pusher", "fps": FPS, "features": features}
    info |= {"total_episodes": len(EPISODES), "total_tasks": len(EPISODES)}
    info |= {"total_frames": len(steps), "data_path": f"data/{file}.parquet"}
    info["video_path"] = f"videos/{{video_key}}/{file}.mp4"
    (root / "meta/info.json").write_text(json.dumps(info, indent=2))
    (root / "meta/stats.json").write_text(json.dumps(statistics, indent=2))


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
    write_dataset(folder / "robot")
    write_simulation(folder / "sim")
