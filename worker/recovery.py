"""What a replica must pass before it claims again: a small clip, from the ranks to the store."""

from contextlib import suppress
from pathlib import Path

from ..jobs.db.database import Database
from ..jobs.errors import StoreBroken
from ..jobs.fleet.replicas import ReplicaInfo
from ..jobs.queue import transitions
from ..jobs.storage import marker
from ..jobs.storage.store import Store, attempt_prefix
from ..spec.job import VIDEO
from ..spec.request import JobRequest
from ..spec.resolve import resolve
from .ranks.group import RankGroup
from .stages.artifacts import writers_for

_REQUEST = JobRequest(prompt="A self-test", size="64x64", num_frames=5, num_inference_steps=2)


def self_test(
    db: Database, store: Store, group: RankGroup, replica: ReplicaInfo, scratch: Path
) -> None:
    """Raises whatever a job would meet."""
    transitions.held_by(db, replica)
    marker.shares_store(db, store)
    card, key = group.plan.card.for_probes(), "self-test"
    recipe, path = resolve(_REQUEST, card), scratch / f"{replica.id}.mp4"
    writer = writers_for(recipe, card, {})[VIDEO]
    # The clip goes where those of jobs do, since a bucket's policy may allow only other prefixes.
    prefix = attempt_prefix(f"{replica.id}-{key}", 0)
    try:
        group.begin(key, recipe, {})
        for _ in range(recipe.num_inference_steps):
            group.step(key)
        writer.write(path, {"video": list(group.decode(key, "video"))})
        writer.check(path)
        with path.open("rb") as file:
            store.put(prefix + writer.extension, file, writer.content_type)
        with suppress(StoreBroken):  # A worker that may not delete can still run jobs.
            store.delete_prefix(prefix)
    finally:
        path.unlink(missing_ok=True)
        group.drop(key)
