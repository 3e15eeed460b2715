"""The saved states of half-done jobs: a file in the store for each chunk, and a row that names it.

A file counts only once its row exists, and only the attempt that holds the job can write rows.
"""

from dataclasses import asdict, dataclass, fields

import sqlalchemy as sa

from ..db.database import Database
from ..db.tables import states
from . import garbage
from .store import states_prefix


@dataclass(frozen=True)
class SavedState:
    """One row of `states`, which names the file of a job's state in one chunk."""

    job_id: str
    chunk: int
    step: int
    """The steps that had been taken, over all chunks."""
    attempt: int
    layouts: list[str]
    """The layouts of the replicas that took those steps."""
    made_for: str
    """A digest of the model, the recipe and the file's format."""
    sha256: str
    bytes: int

    @property
    def key(self) -> str:
        return f"{states_prefix(self.job_id)}{self.attempt}.{self.step}.npz"


_STATES = sa.select(*(states.c[field.name] for field in fields(SavedState)))


def of_job(db: Database, job_id: str) -> list[SavedState]:
    """Return a job's saved states, in the order of their chunks."""
    query = _STATES.filter_by(job_id=job_id).order_by(states.c.chunk)
    with db.connect() as connection:
        return [SavedState(*row) for row in connection.execute(query)]


def saved_step(job_id: str) -> sa.ScalarSelect[int]:
    """Return a subquery for the step from which the job would go on."""
    last = sa.func.coalesce(sa.func.max(states.c.step), 0)
    return sa.select(last).where(states.c.job_id == job_id).scalar_subquery()


def put(connection: sa.Connection, state: SavedState) -> None:
    """Make this the job's latest state. It replaces those of its own and of any later chunk."""
    replaced = states.delete().where(states.c.job_id == state.job_id, states.c.chunk >= state.chunk)
    for row in connection.execute(replaced.returning(*_STATES.selected_columns)).all():
        key = SavedState(*row).key
        if key != state.key:
            garbage.add(connection, key)
    connection.execute(states.insert().values(asdict(state)))


def disown(connection: sa.Connection, state: SavedState) -> None:
    """Mark a file as garbage, unless an earlier call has recorded it."""
    recorded = _STATES.filter_by(job_id=state.job_id, attempt=state.attempt, step=state.step)
    if not connection.execute(recorded).first():
        garbage.add(connection, state.key)


def discard(connection: sa.Connection, job_id: str) -> None:
    """Forget a job's states. This also covers the files whose rows were never written."""
    connection.execute(states.delete().where(states.c.job_id == job_id))
    garbage.add(connection, states_prefix(job_id))
