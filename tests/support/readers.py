"""Reads an export with the packages that people train with."""

import csv
import json
import os
import tempfile
from pathlib import Path

os.environ["HF_DATASETS_OFFLINE"] = "1"

import datasets
import webdataset


def read_splits(folder, format):
    """Return, by split, each sample's record and the bytes of its clip."""
    found = {}
    if format == "webdataset":
        for shard in sorted(folder.glob("*.tar")):
            for sample in webdataset.WebDataset([str(shard)], shardshuffle=False):
                record = json.loads(sample["json"])
                assert record["prompt"] == sample["txt"].decode()
                split = found.setdefault(shard.name.partition("-")[0], [])
                split.append((record, sample.get("mp4") or sample["png"]))
        return found
    with tempfile.TemporaryDirectory() as cache:
        splits = datasets.load_dataset("videofolder", data_dir=str(folder), cache_dir=cache)
        for name, split in splits.items():
            samples = split.cast_column("video", datasets.Video(decode=False))
            clips = [(sample, Path(sample["video"]["path"]).read_bytes()) for sample in samples]
            found[name.replace("validation", "val")] = clips
    return found


def read_back(folder, format):
    """Return the samples of an export that has no splits."""
    splits = read_splits(folder, format)
    assert list(splits) == ["train"]
    return splits["train"]


def media_in(folder):
    """Return the clips, shards and drafts in an export, apart from those that it set aside."""
    files = (file for file in folder.rglob("*") if ".reelq-removed" not in file.parts)
    return {file for file in files if file.suffix in (".mp4", ".tar", ".part")}


def left_out(folder):
    """Return the reason for each row that an export left out, by the row's id."""
    with (folder / "left_out.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["id"]: row["reason"] for row in csv.DictReader(file)}
