"""Makes and finds short-lived tokens, and spends what they allow."""

import hashlib
import re
import secrets
from dataclasses import dataclass

import sqlalchemy as sa

from ...spec.errors import InvalidRequest
from ...spec.request import JobRequest
from ...spec.tokens import NewToken, Token
from ...spec.upload import INPUT_NAMES
from ..db.database import Database, Row, now
from ..db.tables import tokens
from ..errors import Forbidden

_BY_ID = sa.select(tokens, (tokens.c.expires_at <= now()).label("expired")).where(
    tokens.c.id == sa.bindparam("id")
)
# An expired token is kept for this long, so that its holder is told why it stopped working.
KEPT_SECONDS = 86400


class TokenExhausted(Forbidden):
    code = "token_exhausted"


@dataclass(frozen=True)
class Grant:
    """What a caller with a token may reach: that one job, or else the jobs that it submitted."""

    id: str
    job_id: str | None

    def require_submitting(self) -> None:
        if self.job_id:
            raise Forbidden("This token is for one existing job, so it cannot submit or upload")


def digest_of(secret: str) -> str:
    """Return the form in which the secret of a key or a token is stored."""
    # A secret is 192 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(secret.encode("ascii", "backslashreplace")).hexdigest()


def is_token(secret: str) -> bool:
    return bool(re.fullmatch(r"rqt_[0-9a-f]{48}", secret))


def issue(db: Database, new: NewToken, tenant: str, key_id: str | None) -> Token:
    """Make a token, either for one existing job or for submitting some."""
    if new.job_id is None:
        is_valid = new.max_jobs is not None and new.max_gpu_seconds is not None
    else:
        is_valid = new.max_jobs is None and new.max_gpu_seconds is None
    if not is_valid:
        raise InvalidRequest("Give either job_id, or both max_jobs and max_gpu_seconds")
    secret = f"rqt_{secrets.token_hex(24)}"
    insert = tokens.insert().values(
        id=digest_of(secret),
        key_id=key_id,
        tenant=tenant,
        job_id=new.job_id,
        jobs_left=new.max_jobs or 0,
        uploads_left=(new.max_jobs or 0) * len(INPUT_NAMES),
        gpu_seconds_left=new.max_gpu_seconds or 0,
        expires_at=now(new.expires_in),
    )
    with db.connect() as connection:
        expires_at = connection.execute(insert.returning(tokens.c.expires_at)).scalar_one()
    return Token(token=secret, expires_at=expires_at)


def find(db: Database, secret: str) -> Row | None:
    with db.connect() as connection:
        return connection.execute(_BY_ID, {"id": digest_of(secret)}).first()


def check_request(request: JobRequest) -> None:
    """Refuse the fields that only the key's owner may decide."""
    for name, usual in (("webhook_url", None), ("priority", "normal")):
        if getattr(request, name) != usual:
            raise Forbidden(f"{name}: a token cannot set this; leave it out")
    if request.guardrails is False:
        raise Forbidden("guardrails: a token cannot turn them off; leave this out")


def spend_on_job(connection: sa.Connection, token_id: str, gpu_seconds: float) -> None:
    """Take one job and its GPU seconds from a token, or raise `TokenExhausted`.

    Call this in the transaction that stores the job, so that a refusal rolls it back.
    """
    this_token = tokens.c.id == token_id
    left = connection.execute(sa.select(tokens).where(this_token).with_for_update()).first()
    if left is None or not left.jobs_left:
        raise TokenExhausted("This token has submitted all of its jobs; get a new one")
    if gpu_seconds > left.gpu_seconds_left:
        raise TokenExhausted(
            f"This job would take about {gpu_seconds:.3g} GPU seconds, and the token has "
            f"{left.gpu_seconds_left:.3g} left; ask for a smaller clip, or get a new token"
        )
    rest = {
        "jobs_left": left.jobs_left - 1,
        "gpu_seconds_left": left.gpu_seconds_left - gpu_seconds,
    }
    connection.execute(tokens.update().where(this_token).values(rest))


def spend_on_upload(db: Database, token_id: str) -> None:
    """Take one upload from a token, or raise `TokenExhausted`."""
    update = tokens.update().where(tokens.c.id == token_id, tokens.c.uploads_left > 0)
    with db.connect() as connection:
        if not connection.execute(update.values(uploads_left=tokens.c.uploads_left - 1)).rowcount:
            raise TokenExhausted("This token has uploaded all the files that it may; get a new one")


def forget_expired(db: Database) -> int:
    """Delete some tokens that expired long ago, and return how many."""
    old = sa.select(tokens.c.id).where(tokens.c.expires_at < now(-KEPT_SECONDS)).limit(1000)
    with db.connect() as connection:
        # Selecting first keeps an idle server from writing.
        if ids := connection.scalars(old).all():
            connection.execute(tokens.delete().where(tokens.c.id.in_(ids)))
    return len(ids)
