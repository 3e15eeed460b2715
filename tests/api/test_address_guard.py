"""Verdicts are asked of the guard alone. Whatever is dialled is the test's own receiver."""

import asyncio

import httpx
import pytest

from reelq.jobs.auth.address_guard import AddressGuard, ForbiddenAddress, GuardedTransport
from reelq.spec.errors import CannotServe
from support.receiver import reply

PUBLIC = "1.2.3.4"


def permitted(addresses, url="https://hooks.example/", allow=()):
    guard = AddressGuard(resolver=lambda host: addresses).allowing(allow)
    try:
        return guard.resolve(httpx.URL(url))
    except ForbiddenAddress:
        return []


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1",
        "127.9.9.9",
        "0.0.0.0",
        "10.1.2.3",
        "172.16.0.9",
        "192.168.1.9",
        "100.64.0.9",
        "169.254.7.7",
        "224.0.0.9",
        "192.0.0.9",
        "::",
        "::1",
        "fe80::9",
        "fe80::9%lo",
        "fd12::9",
        "fec0::9",
        "ff02::9",
        "::ffff:10.1.2.3",
        "::10.1.2.3",
        "64:ff9b::10.1.2.3",
        "2002:a01:203::",
    ],
)
def test_an_address_that_is_not_public_is_passed_over(address):
    assert permitted([address]) == []
    assert permitted([address, PUBLIC]) == [PUBLIC]


@pytest.mark.parametrize("address", [PUBLIC, "2a00::9", "64:ff9b::102:304"])
def test_a_public_address_is_permitted(address):
    assert permitted([address]) == [address]


@pytest.mark.parametrize(
    ("entry", "opens"),
    [
        ("10.1.2.3", True),
        ("10.0.0.0/8", True),
        ("Hooks.Example", True),
        ("hooks.example:443", True),
        ("10.1.2.3:443", True),
        ("hooks.example:80", False),
        ("example", False),
        ("10.2.0.0/16", False),
        ("fd00::/8", False),
    ],
)
def test_the_operator_opens_addresses_networks_and_names(entry, opens):
    assert bool(permitted(["10.1.2.3"], allow=[entry])) == opens


@pytest.mark.parametrize("entry", ["*", "http://hooks.example", "10.0.0.0/40", "host:port"])
def test_a_mistaken_entry_is_refused(entry):
    with pytest.raises(CannotServe, match="REELQ_WEBHOOK_ALLOW"):
        AddressGuard().allowing([entry])


@pytest.mark.parametrize(
    "host",
    [
        "localhost",
        "LOCALHOST.",
        "a.localhost",
        "127.1",
        "0x7f000001",
        "2130706433",
        "[::1]",
        "[::ffff:7f00:1]",
        "hooks.example@10.1.2.3",
    ],
)
def test_a_url_that_is_forbidden_on_its_face_is_refused_without_a_lookup(host):
    guard = AddressGuard(resolver=lambda host: pytest.fail("looked up"))
    guard.check("http://hooks.example/", "webhook_url")
    with pytest.raises(ForbiddenAddress, match=r"webhook_url.*REELQ_WEBHOOK_ALLOW"):
        guard.check(f"http://{host}/", "webhook_url")


def fetch(url, guard):
    async def get():
        async with httpx.AsyncClient(transport=GuardedTransport(guard)) as client:
            return await client.get(url, follow_redirects=True)

    return asyncio.run(get())


def test_the_address_that_was_checked_is_the_one_dialled(receiver):
    lookups = []
    guard = AddressGuard(resolver=lambda host: lookups.append(host) or ["127.0.0.1"])
    url = f"http://hooks.invalid:{receiver.port}/"
    with pytest.raises(ForbiddenAddress):
        fetch(url, guard)
    assert receiver.received == []
    assert fetch(url, guard.allowing(["hooks.invalid"])).status_code == 200
    assert lookups == ["hooks.invalid"] * 2
    assert receiver.received[0].headers["host"] == f"hooks.invalid:{receiver.port}"


def test_a_client_that_follows_redirects_stays_under_the_guard(receiver):
    receiver.answer = lambda _: reply(302, Location=f"http://inner.invalid:{receiver.port}/")
    guard = AddressGuard(resolver=lambda host: ["127.0.0.1"]).allowing(["outer.invalid"])
    with pytest.raises(ForbiddenAddress, match=r"inner\.invalid"):
        fetch(f"http://outer.invalid:{receiver.port}/", guard)
    assert len(receiver.received) == 1
