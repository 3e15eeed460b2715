"""Servers behind TLS on loopback, with a certificate of their own."""

import http.client
import json
import re
import ssl
import subprocess
import threading
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import redis

from .receiver import whole_body
from .servers import Redis

AWS_GUIDE = Path(__file__).parents[2] / "docs/guides/aws.md"


def certificate(folder):
    """The paths of a new self-signed certificate for 127.0.0.1, and of its key."""
    options = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -out cert.pem -keyout key.pem"
    )
    subprocess.run(["openssl", *options.split()], cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem", folder / "key.pem"


class TlsRedis(Redis):
    def __init__(self):
        super().__init__()
        self.certificate, self._key = certificate(self.folder)
        self.url = f"rediss://127.0.0.1:{self.port}/0"

    def command(self):
        options = f"--port 0 --tls-port {self.port} --tls-auth-clients no"
        files = "--tls-cert-file", self.certificate, "--tls-key-file", self._key
        return [*super().command(), *options.split(), *files]

    def client(self):
        return redis.Redis.from_url(self.url, ssl_ca_certs=self.certificate, socket_timeout=5)


class StrictStore(ThreadingHTTPServer):
    """An https front for SeaweedFS that is as strict as other stores are.

    It rejects checksum trailers, as GCS does. It also enforces the IAM policy of our guide for AWS
    on `storage_url`, and answers 403 for a missing object, as AWS does under such a policy.
    """

    def __init__(self, seaweed, folder):
        super().__init__(("127.0.0.1", 0), _Request)
        self.certificate, key = certificate(folder)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, key)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.upstream_port, self.storage_url = seaweed.port, seaweed.new_url()
        self.env = seaweed.env | {
            "AWS_ENDPOINT_URL": f"https://127.0.0.1:{self.server_port}",
            "AWS_CA_BUNDLE": str(self.certificate),
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        bucket, prefix = self.storage_url.removeprefix("s3://").split("/")
        policy = re.search(r"```json\n(.*?)```", AWS_GUIDE.read_text(), re.DOTALL)[1]
        policy = policy.replace("my-bucket", bucket).replace("reelq/", f"{prefix}/")
        self.statements = json.loads(policy)["Statement"]
        self.denied = set()
        """Actions to take out of the policy."""
        self.fails = lambda method, query: False
        """Chooses the requests that get a 503."""
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def allows(self, action, resource, prefix):
        return action not in self.denied and any(
            action in each["Action"]
            and fnmatch(f"arn:aws:s3:::{resource}", each["Resource"])
            and fnmatch(
                prefix, each.get("Condition", {}).get("StringLike", {}).get("s3:prefix", "*")
            )
            for each in self.statements
        )

    def server_close(self):
        self.shutdown()
        super().server_close()


class _Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle_any(self):
        server, address = self.server, urlsplit(self.path)
        if "X-Amz-Trailer" in self.headers:
            self.close_connection = True
            return self.refuse(400, "InvalidArgument")
        if (body := whole_body(self)) is None:
            return
        resource, query = unquote(address.path).strip("/"), parse_qs(address.query, True)
        action = _action(self.command, "/" in resource, query)
        server.requests.append((self.command, query))
        if not server.allows(action, resource, query.get("prefix", [""])[0]):
            return self.refuse(403, "AccessDenied")
        if server.fails(self.command, query):
            return self.refuse(503, "ServiceUnavailable")
        upstream = http.client.HTTPConnection("127.0.0.1", server.upstream_port)
        upstream.request(self.command, self.path, body, dict(self.headers))
        answer = upstream.getresponse()
        content = answer.read()
        upstream.close()
        if answer.status == 404 and action == "s3:GetObject":
            return self.refuse(403, "AccessDenied")
        kept = "ETag", "Content-Type", "Content-Range"
        self.answer(answer.status, content, {k: v for k in kept if (v := answer.getheader(k))})

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_any

    def refuse(self, status, code):
        self.answer(status, f"<Error><Code>{code}</Code></Error>".encode(), {})

    def answer(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def _action(method, on_object, query):
    """The IAM action that AWS requires for a request."""
    if not on_object:
        listing = "s3:ListBucketMultipartUploads" if "uploads" in query else "s3:ListBucket"
        return "s3:CreateBucket" if method == "PUT" else listing
    if method == "DELETE":
        return "s3:AbortMultipartUpload" if "uploadId" in query else "s3:DeleteObject"
    return "s3:GetObject" if method in ("GET", "HEAD") else "s3:PutObject"
