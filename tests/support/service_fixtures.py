"""Fixtures that give a test the whole service, or its job layer alone."""

import contextlib

import pytest

DEPLOYMENTS = ("embedded", "cluster")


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


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    return request.param


@pytest.fixture
def new_queue(request, database, tmp_path_factory):
    """`new_queue(**settings)` makes a `support.queues.Queue` on an empty database of each kind."""
    from .queues import Queue

    queues = []

    def make(**settings):
        on_postgres = database == "postgres"
        url = request.getfixturevalue("postgres").create_database() if on_postgres else None
        queues.append(Queue(tmp_path_factory.mktemp("queue"), url, **settings))
        return queues[-1]

    yield make
    for queue in queues:
        queue.service.close()


@pytest.fixture
def queue(new_queue):
    return new_queue()
