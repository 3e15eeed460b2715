"""Serves index.html, and hands it tokens, so that the key never reaches a browser.

REELQ_CORS_ORIGINS=http://localhost:3000 reelq serve demo
python backend.py    # with REELQ_URL and REELQ_API_KEY for any other server
"""

import argparse
import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from reelq.client import Client, ReelqError

API = os.environ.get("REELQ_URL", "http://127.0.0.1:8000").rstrip("/")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.answer(200, "text/html", Path(__file__).with_name("index.html").read_text())

    def do_POST(self) -> None:
        # A real app first checks who the user is, and whether they may make another clip.
        try:
            with Client(API) as client:
                token = client.create_token(max_jobs=1, max_gpu_seconds=300).token
        except ReelqError as error:
            self.answer(502, "application/json", json.dumps({"error": {"message": str(error)}}))
        else:
            self.answer(200, "application/json", json.dumps({"api": API, "token": token}))

    def answer(self, status: int, content_type: str, body: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(body.encode())


parser = argparse.ArgumentParser(description="Serves the example page.")
parser.add_argument("--port", type=int, default=3000)
server = ThreadingHTTPServer(("127.0.0.1", parser.parse_args().port), Handler)
print(f"Open http://localhost:{server.server_port}", flush=True)
server.serve_forever()
