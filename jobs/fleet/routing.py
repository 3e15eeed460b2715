"""Finds the pool that a request should run in."""

import time

import sqlalchemy as sa

from ...spec.card import ModelCard
from ...spec.errors import InvalidRequest
from ...spec.job import DEFAULT_POOL
from ...spec.jsontext import brief
from ...spec.presets import why_unsupported
from ..db.database import Database
from ..db.tables import pools
from .pools import READY_REPLICAS, parse_card

_CARDS_FRESH_SECONDS = 0.5


class Router:
    """Finds a request's pool and that pool's card. The cards are cached for a moment."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._cards: dict[str, ModelCard] = {}
        self._fresh_until = 0.0

    def route(self, model: str | None, pool: str | None) -> tuple[str, ModelCard | None]:
        """Return the name of the pool to run in, and its card unless it has no model yet."""
        if time.monotonic() < self._fresh_until:
            try:
                return _route(model, pool, self._cards)
            except InvalidRequest:
                pass  # A worker may have joined since the cards were read.
        return _route(model, pool, self.cards())

    def cards(self) -> dict[str, ModelCard]:
        """Read each pool's card afresh. The pools come in the order in which they are preferred."""
        preferred = READY_REPLICAS == 0, pools.c.name != DEFAULT_POOL, pools.c.name
        query = sa.select(pools.c.name, pools.c.card).order_by(*preferred)
        with self._db.connect() as connection:
            rows = connection.execute(query).all()
        self._cards = {name: parse_card(card) for name, card in rows}
        self._fresh_until = time.monotonic() + _CARDS_FRESH_SECONDS
        return self._cards


def _route(
    model: str | None, pool: str | None, cards: dict[str, ModelCard]
) -> tuple[str, ModelCard | None]:
    if pool not in (None, DEFAULT_POOL, *cards):
        raise InvalidRequest(
            f"pool: {brief(pool)} does not exist; use {', '.join(sorted({DEFAULT_POOL, *cards}))}, "
            f"or start a worker with --pool {pool}"
        )
    if model is None:
        name = pool or DEFAULT_POOL
        return name, cards.get(name)
    for name, card in cards.items():
        if card.answers_to(model) and pool in (None, name):
            return name, card
    if reason := why_unsupported(model):
        raise InvalidRequest(f"model: {brief(model)} {reason}")
    served = ", ".join(f"{card.name} (pool {name})" for name, card in cards.items())
    where = f" in pool {pool}" if pool else ""
    remedy = f"use one of {served}" if served else "no worker has started yet, so leave it out"
    raise InvalidRequest(f"model: {brief(model)} is not served{where}; {remedy}")
