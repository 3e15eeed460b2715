"""`rediss://` against a real Redis with a self-signed certificate."""

import pytest
from kombu.exceptions import OperationalError

from reelq.jobs.fleet.wakeups import celery_app
from reelq.jobs.settings import Settings
from support.tls import TlsRedis


def connect(url):
    with celery_app(Settings(redis_url=url)).connection_for_write() as connection:
        connection.ensure_connection(max_retries=0)
        return connection.default_channel.client.ping()


def test_the_certificate_and_its_host_are_checked_unless_the_url_says_otherwise():
    with TlsRedis() as server:
        trusted = f"{server.url}?ssl_ca_certs={server.certificate}"
        assert connect(trusted) and connect(f"{server.url}?ssl_cert_reqs=none")
        with pytest.raises(OperationalError, match=r"self.signed certificate"):
            connect(server.url)
        with pytest.raises(OperationalError, match="Hostname mismatch"):
            connect(trusted.replace("127.0.0.1", "localhost"))
