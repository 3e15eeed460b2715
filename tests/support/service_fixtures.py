"""Fixtures that give a test the whole service, or its job layer alone."""

import contextlib
import functools
import os
import shutil
from pathlib import Path

import pytest

DEPLOYMENTS = ("embedded", "cluster")
cluster_is_slow = pytest.mark.parametrize(
    "deployment", ["embedded", pytest.param("cluster", marks=pytest.mark.slow)]
)
"""For a test that hardly depends on the deployment. Its cluster form is left to the slow run."""


def make_site(request, deployment, **settings):
    from .service import Site

    names = ("postgres", "redis_server", "seaweed") if deployment == "cluster" else ()
    servers = tuple(map(request.getfixturevalue, names))
    folder = request.getfixturevalue("tmp_path_factory").mktemp(deployment)
    return Site(folder, servers, **settings)


@contextlib.contextmanager
def logs_on_failure(request, sites):
    failures = request.session.testsfailed
    yield
    if request.session.testsfailed > failures:
        print(*(site.logs() for site in sites), sep="\n")


@pytest.fixture(params=DEPLOYMENTS)
def deployment(request):
    """Runs a test against each. Parametrize it to pick one."""
    return request.param


@pytest.fixture
def new_site(request):
    """`new_site(deployment, **settings)` makes a site of the test's own, with nothing started."""
    sites = []

    def make(deployment, **settings):
        sites.append(make_site(request, deployment, **settings))
        return sites[-1]

    with logs_on_failure(request, sites):
        yield make
    for site in sites:
        site.close()


@pytest.fixture
def site_on_more_gpus(new_site):
    """`site_on_more_gpus(**settings)` makes an embedded site that takes one GPU for several."""
    folders = [str(Path(__file__).with_name("more_gpus")), os.environ.get("PYTHONPATH")]

    def make(**settings):
        site = new_site("embedded", PYTHONPATH=os.pathsep.join(filter(None, folders)), **settings)
        site.env["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        return site

    return make


@pytest.fixture(scope="session")
def _live_sites():
    sites = {}
    yield sites
    for site in sites.values():
        site.close()


@pytest.fixture
def live(request, deployment, _live_sites):
    """A keyless site with one replica, shared by the whole run, since starting one takes seconds.

    Leave it as you found it: no key, no unfinished job, no stopped process.
    """
    if deployment not in _live_sites:
        _live_sites[deployment] = make_site(request, deployment)
        _live_sites[deployment].start()
    with logs_on_failure(request, [_live_sites[deployment]]):
        yield _live_sites[deployment]


@pytest.fixture
def url(queue):
    """The URL of an API with no worker. A module that needs one overrides this with `live.url`."""
    from .batches import serving

    with serving(queue) as url:
        yield url


@pytest.fixture
def client(url):
    from reelq.client import Client

    with Client(url) as client:
        yield client


@pytest.fixture
def reelq(url, monkeypatch, capsys, tmp_path):
    """Runs a `reelq` command in this process, against the API at `url`."""
    from .commands import runner

    return runner(url, monkeypatch, capsys, tmp_path)


@pytest.fixture
def bench(queue):
    from .batches import Bench

    return Bench(queue)


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    return request.param


@pytest.fixture(scope="session")
def _migrated(tmp_path_factory):
    """Gives the URL or file of a migrated database, which is quicker to copy than to make."""
    from reelq.jobs.db import schema
    from reelq.jobs.db.database import open_database
    from reelq.jobs.settings import Settings

    @functools.cache
    def migrate(postgres):
        url = postgres and postgres.create_database()
        settings = Settings(data_dir=tmp_path_factory.mktemp("migrated"), database_url=url)
        with contextlib.closing(open_database(settings)) as db:
            schema.upgrade(db)
        return url or settings.sqlite_path

    return migrate


@pytest.fixture
def new_queue(request, database, tmp_path_factory, _migrated):
    """`new_queue(**settings)` makes a `support.queues.Queue` on an empty database of each kind."""
    from .queues import Queue

    queues = []

    def make(**settings):
        folder, url = tmp_path_factory.mktemp("queue"), None
        copy = not queues  # Copies share an installation id, which two queues of a test must not.
        if database == "postgres":
            postgres = request.getfixturevalue("postgres")
            url = postgres.create_database(copy_of=_migrated(postgres) if copy else None)
        elif copy:
            shutil.copy(_migrated(None), folder)
        queues.append(Queue(folder, url, **settings))
        return queues[-1]

    yield make
    for queue in queues:
        queue.service.close()


@pytest.fixture
def queue(new_queue):
    return new_queue()


@pytest.fixture
def served(queue):
    """An HTTP client of an API that serves `queue` on a real socket."""
    from .api import serving

    with serving(queue.service) as http:
        yield http


@pytest.fixture
def cli(served, monkeypatch, capsys, tmp_path):
    """Runs a `reelq` command in this process, against that API."""
    from .commands import runner

    return runner(str(served.base_url), monkeypatch, capsys, tmp_path)
