"""Fixtures that give a test a `support.service.Site`."""

import pytest

DEPLOYMENTS = ("embedded", "cluster")


def _make_site(request, deployment, **settings):
    from .service import Site

    names = ("postgres", "redis_server", "seaweed") if deployment == "cluster" else ()
    servers = tuple(map(request.getfixturevalue, names))
    folder = request.getfixturevalue("tmp_path_factory").mktemp(deployment)
    return Site(folder, servers, **settings)


@pytest.fixture(params=DEPLOYMENTS)
def deployment(request):
    """Runs a test against each. Parametrize it to pick one."""
    return request.param


@pytest.fixture
def new_site(request):
    """`new_site(deployment, **settings)` makes a site of the test's own, with nothing started."""
    sites = []

    def make(deployment, **settings):
        sites.append(_make_site(request, deployment, **settings))
        return sites[-1]

    yield make
    for site in sites:
        print(site.logs())  # pytest shows it only for a failure.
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
        _live_sites[deployment] = _make_site(request, deployment)
        _live_sites[deployment].start()
    yield _live_sites[deployment]
    print(_live_sites[deployment].logs())
