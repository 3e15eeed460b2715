"""Receives reelq's webhooks: verifies each one, ignores repeats, and saves the clip.

export WEBHOOK_SECRET=whsec_...    # from GET /webhooks/secret
python webhook_receiver.py clips --port 9000

Then submit jobs with "webhook_url": "http://127.0.0.1:9000/".
"""

import argparse
import hashlib
import os
import threading
from pathlib import Path
from typing import Any

import httpx
import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from standardwebhooks.webhooks import Webhook, WebhookVerificationError


def create_app(secret: str, folder: Path) -> FastAPI:
    app, webhook = FastAPI(), Webhook(secret)
    # Handled ids are kept on disk, since a repeat may come after a restart. A real application
    # would keep them in its database.
    handled = folder / ".handled"
    handled.mkdir(parents=True, exist_ok=True)
    locks = [threading.Lock() for _ in range(64)]

    def handle_once(message_id: str, event: dict[str, Any]) -> None:
        with locks[hash(message_id) % len(locks)]:  # A repeat may overtake a slow download.
            if not (handled / message_id).exists():
                handle(event, folder)
                # Mark it last. If handling fails, we answer 500 and reelq sends the webhook again.
                (handled / message_id).touch()

    @app.post("/", status_code=204)
    async def receive(request: Request) -> None:
        try:
            # The signature covers the bytes as they were sent, so verify before parsing.
            event = webhook.verify(await request.body(), dict(request.headers))
        except WebhookVerificationError as error:
            raise HTTPException(401, str(error)) from None
        await run_in_threadpool(handle_once, request.headers["webhook-id"], event)

    return app


def handle(event: dict[str, Any], folder: Path) -> None:
    job = event["data"]
    if event["type"] == "job.succeeded":
        clip = httpx.get(job["output"]["url"]).raise_for_status().content
        if hashlib.sha256(clip).hexdigest() != job["output"]["sha256"]:
            raise HTTPException(502, "The clip came damaged")
        (folder / f"{job['id']}.mp4").write_bytes(clip)
    print(event["type"], job["id"], flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Saves the clips that webhooks announce.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--port", type=int, default=9000)
    arguments = parser.parse_args()
    if not (secret := os.environ.get("WEBHOOK_SECRET")):
        parser.error("set WEBHOOK_SECRET to the secret that GET /webhooks/secret gives")
    uvicorn.run(create_app(secret, arguments.folder), port=arguments.port)
