"""Real Postgres, PgBouncer, Redis and SeaweedFS on loopback. A test may kill or freeze each.

A server keeps its ports and its data across `kill()` and `start()`.
"""

import contextlib
import itertools
import os
import pwd
import random
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import boto3
import botocore.config
import psutil
import psycopg
import redis

from . import programs

START_SECONDS = 120
_ports_given = set()


def free_port():
    """A free port whose number plus 10,000, which SeaweedFS also takes, is free too.

    Both lie below the ephemeral range, so no outgoing connection takes one while its server
    is down. Each of pytest-xdist's processes has ports of its own.
    """
    process = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    processes = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    while True:
        port = random.SystemRandom().randrange(12_000 + process, 22_000, processes)
        if port in _ports_given:
            continue
        with contextlib.suppress(OSError), socket.socket() as low, socket.socket() as high:
            low.bind(("127.0.0.1", port))
            high.bind(("127.0.0.1", port + 10_000))
            _ports_given.add(port)
            return port


def _memory_folder():
    """Making and deleting hundreds of databases is much quicker in memory, if there is room."""
    with contextlib.suppress(OSError):
        if shutil.disk_usage("/dev/shm").free > 8 << 30:
            return "/dev/shm"
    return None


class Server:
    def __init__(self, parent_folder=None):
        self.name = type(self).__name__.lower()
        # Not under pytest's own folder, which only its owner can enter.
        self.folder = Path(tempfile.mkdtemp(prefix=f"reelq-{self.name}-", dir=parent_folder))
        self.log = self.folder / "log"
        self.port = free_port()
        self.process = None
        self.popen_options = {}

    def command(self):
        raise NotImplementedError

    def probe(self):
        """Raises until the server does useful work."""
        raise NotImplementedError

    def start(self, wait=True):
        """Launches the server unless it is running, and waits until it answers."""
        if self.process is None or self.process.poll() is not None:
            with self.log.open("ab") as log:
                self.process = subprocess.Popen(
                    self.command(),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    cwd=self.folder,
                    **self.popen_options,
                )
        deadline = time.monotonic() + START_SECONDS
        while wait:
            try:
                return self.probe()
            except Exception as error:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    self.kill()
                    tail = self.log.read_text(errors="replace")[-3000:]
                    raise RuntimeError(f"{self.name} did not start:\n{tail}") from error
                time.sleep(0.05)

    def _give_up_root(self):
        """For a server that refuses to run as root."""
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self.popen_options = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def _signal(self, number):
        """Signals the server and its children, which under Postgres leave the process group."""
        if self.process is None or self.process.poll() is not None:
            return []
        parent = psutil.Process(self.process.pid)
        parent.suspend()  # So that it forks no child behind our back.
        family = [*parent.children(recursive=True), parent]
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return family

    def freeze(self):
        self._signal(signal.SIGSTOP)

    def thaw(self):
        self._signal(signal.SIGCONT)

    def kill(self):
        for process in self._signal(signal.SIGKILL):
            with contextlib.suppress(psutil.NoSuchProcess):
                while process.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.01)
        if self.process is not None:
            self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def close(self):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info):
        self.close()


class Postgres(Server):
    def __init__(self, fsync=False, standby_of=None):
        """Without fsync a killed server still loses nothing. Benchmarks want it on."""
        super().__init__(None if fsync else _memory_folder())
        self.fsync = fsync
        self.program = programs.find("postgres")
        self._names = (f"reelq_{n}" for n in itertools.count())
        self._give_up_root()
        if standby_of:
            copy = ["-d", standby_of.url(), "--write-recovery-conf", "--checkpoint=fast"]
            self._make_data("pg_basebackup", *copy)
        else:
            self._make_data("initdb", "-U", "reelq", "-A", "trust", "-E", "UTF8", "--no-locale")

    def _make_data(self, program, *options):
        subprocess.run(
            [self.program.with_name(program), "-D", "data", "--no-sync", *options],
            check=True,
            stdout=subprocess.DEVNULL,
            cwd=self.folder,
            **self.popen_options,
        )

    def command(self):
        settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 200,
            "fsync": "on" if self.fsync else "off",
            # A killed server would leave these segments behind in /dev/shm.
            "dynamic_shared_memory_type": "mmap",
        }
        return [self.program, "-D", "data", *(f"--{k}={v}" for k, v in settings.items())]

    def url(self, database="postgres"):
        return f"postgresql://reelq@127.0.0.1:{self.port}/{database}"

    def probe(self):
        psycopg.connect(self.url(), connect_timeout=5).close()

    def create_database(self, copy_of=None):
        """The URL of a new database, which is empty or a copy of the one at that URL."""
        template = copy_of.rpartition("/")[2] if copy_of else "template1"
        name = next(self._names)
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        return self.url(name)

    @contextlib.contextmanager
    def read_only(self, url):
        """Makes the database of this URL read-only for a spell, and leaves the others alone.

        Its sessions are ended at the start, as in a failover. Those that begin during the spell
        stay read-only after it, as they would on a standby.
        """
        name = urlsplit(url).path[1:]
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
            connection.execute(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s",
                [name],
            )
        try:
            yield
        finally:
            with psycopg.connect(self.url(), autocommit=True) as connection:
                connection.execute(f"ALTER DATABASE {name} RESET default_transaction_read_only")

    def close(self):
        # An immediate shutdown, unlike a kill, gives back the System V segment.
        self.thaw()
        if self.process is not None:
            self.process.send_signal(signal.SIGQUIT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
        super().close()


class PgBouncer(Server):
    """Pools the connections to every database of a Postgres, in transaction mode."""

    def __init__(self, postgres, pool_size=2):
        super().__init__()
        self._give_up_root()
        self._postgres = postgres
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=reelq\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\n"
            "unix_socket_dir =\nauth_type = any\npool_mode = transaction\n"
            f"default_pool_size = {pool_size}\nserver_round_robin = 1\n"
        )

    def command(self):
        return [programs.pgbouncer(), "pgbouncer.ini"]

    def url_for(self, url):
        """The pooled URL of a database."""
        return url.replace(f":{self._postgres.port}/", f":{self.port}/")

    def probe(self):
        psycopg.connect(self.url_for(self._postgres.url()), connect_timeout=5).close()


class Nginx(Server):
    """Has nginx's defaults, apart from its files and this `location`."""

    def __init__(self, location):
        super().__init__()
        self._give_up_root()
        self.url = f"http://127.0.0.1:{self.port}"
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        files = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
        (self.folder / "nginx.conf").write_text(
            f"daemon off; pid nginx.pid; events {{}} http {{ access_log off; {files} "
            f"server {{ listen 127.0.0.1:{self.port}; {location} }} }}"
        )

    def command(self):
        return [programs.find("nginx"), "-p", self.folder, "-c", "nginx.conf", "-e", "stderr"]

    def probe(self):
        socket.create_connection(("127.0.0.1", self.port), timeout=5).close()


class Redis(Server):
    DATABASES = 256

    def __init__(self):
        super().__init__()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self._numbers = itertools.count(1)

    def command(self):
        options = f"--bind 127.0.0.1 --port {self.port} --databases {self.DATABASES}"
        return [programs.find("redis-server"), *options.split(), "--save", ""]

    def client(self):
        return redis.Redis.from_url(self.url, socket_timeout=5)

    def probe(self):
        socket.create_connection(("127.0.0.1", self.port), timeout=5).close()
        with self.client() as client:
            client.ping()

    def new_url(self):
        """The URL of a database that nobody has used."""
        return f"redis://127.0.0.1:{self.port}/{next(self._numbers)}"

    def flush(self):
        with self.client() as client:
            client.flushall()


class Seaweed(Server):
    """For 15 s after a launch, a write to a new bucket waits; after a restart, any write does."""

    BUCKET = "shared"

    def __init__(self):
        super().__init__()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "reelq",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        self.popen_options = {"env": os.environ | self.env}
        self._ports = {part: free_port() for part in ("master", "filer", "volume")}
        self._names = (f"reelq-{n}" for n in itertools.count())

    def command(self):
        # Each bucket takes several volumes, which are sparse files.
        options = (
            "server -s3 -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.peers=none "
            "-master.telemetry=false -master.volumeSizeLimitMB=256 -volume.max=2000 "
            f"-volume.preStopSeconds=0 -s3.port.iceberg=0 -s3.port={self.port}"
        )
        ports = [f"-{part}.port={port}" for part, port in self._ports.items()]
        return [programs.find("weed"), *options.split(), f"-dir={self.folder}", *ports]

    def client(self):
        return boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=self.env["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.env["AWS_SECRET_ACCESS_KEY"],
            region_name=self.env["AWS_DEFAULT_REGION"],
            config=botocore.config.Config(signature_version="s3v4", retries={"max_attempts": 0}),
        )

    def probe(self):
        socket.create_connection(("127.0.0.1", self.port), timeout=5).close()
        with contextlib.closing(self.client()) as s3:
            if not any(bucket["Name"] == self.BUCKET for bucket in s3.list_buckets()["Buckets"]):
                s3.create_bucket(Bucket=self.BUCKET)
            s3.put_object(Bucket=self.BUCKET, Key="probe", Body=b"probe")

    def new_url(self):
        """The s3:// URL of an unused prefix: quicker than a new bucket."""
        return f"s3://{self.BUCKET}/{next(self._names)}"

    def create_bucket(self):
        """The s3:// URL of a new, empty bucket."""
        name = next(self._names)
        with contextlib.closing(self.client()) as s3:
            s3.create_bucket(Bucket=name)
        return f"s3://{name}"

    def close(self):
        super().close()
        for port in (self.port, *self._ports.values()):
            for number in (port, port + 10_000):
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{number}.sock"):
                    leftover.unlink(missing_ok=True)
