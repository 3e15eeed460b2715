"""Reading an export with the packages that people train with."""

import json
import os
import tempfile
from pathlib import Path

os.environ["HF_DATASETS_OFFLINE"] = "1"

import datasets
import webdataset


def read_back(folder, format):
    """Each sample's record, and the bytes of its clip."""
    if format == "webdataset":
        shards = sorted(map(str, folder.glob("*.tar")))
        samples = list(webdataset.WebDataset(shards, shardshuffle=False))
        assert all(json.loads(each["json"])["prompt"] == each["txt"].decode() for each in samples)
        return [(json.loads(each["json"]), each.get("mp4") or each["png"]) for each in samples]
    with tempfile.TemporaryDirectory() as cache:
        splits = datasets.load_dataset("videofolder", data_dir=str(folder), cache_dir=cache)
        assert list(splits) == ["train"]
        samples = splits["train"].cast_column("video", datasets.Video(decode=False))
        return [(each, Path(each["video"]["path"]).read_bytes()) for each in samples]
