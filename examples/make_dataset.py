"""Submits a file of prompts as a batch, waits for it, and exports it. Safe to run again.

export REELQ_URL=http://127.0.0.1:8000    # and REELQ_API_KEY, where the server has keys
python make_dataset.py prompts.csv kitchen
"""

import sys

from reelq.client import Client, Manifest

file, name = sys.argv[1:]
with Client() as client, Manifest(file) as manifest:
    client.batches.submit(name, manifest)
    if client.batches.wait(name).failures:
        client.batches.retry(name, reseed=True)
        client.batches.wait(name)
    print(client.batches.export(name, folder=name))
