"""Submits a clip for each prompt, waits for them, and saves them in the current folder.

export REELQ_URL=http://127.0.0.1:8000    # and REELQ_API_KEY, where the server has keys
python make_clips.py "A robot arm stacks boxes" "A car turns left in the rain"
"""

import sys

from reelq.client import Client, JobFailed

with Client() as client:
    # All are queued before any is waited for, so that every worker has something to do.
    jobs = [client.submit(prompt, seed=0) for prompt in sys.argv[1:]]
    for job in jobs:
        try:
            print(client.download(job, f"{job.id}.mp4"))
        except JobFailed as error:
            print(error, file=sys.stderr)
