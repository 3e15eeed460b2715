"""Each tenant's webhook secret, and the Standard Webhooks headers made with it."""

import base64
import secrets
from datetime import UTC, datetime

import sqlalchemy as sa
from standardwebhooks.webhooks import Webhook

from ..db.database import Database, now
from ..db.tables import webhook_secrets

# After a rotation the old secret signs too for this long, so that receivers can change over.
_OVERLAP_SECONDS = 86400

_columns = webhook_secrets.c


def current_secret(db: Database, tenant: str) -> str:
    return _signing_secrets(db, tenant)[0]


def rotate_secret(db: Database, tenant: str) -> str:
    """Give the tenant a new secret, and return it. The old one also signs for another day."""
    secret = _new_secret()
    moved = {"secret": secret, "previous": _columns.secret, "previous_until": now(_OVERLAP_SECONDS)}
    insert = db.insert(webhook_secrets).values(tenant=tenant, secret=secret)
    with db.connect() as connection:
        connection.execute(insert.on_conflict_do_update(index_elements=["tenant"], set_=moved))
    return secret


def signed_headers(db: Database, tenant: str, message_id: str, body: str) -> dict[str, str]:
    """Return a webhook's Standard Webhooks headers, with a signature for each valid secret."""
    moment = datetime.now(UTC)
    signers = map(Webhook, _signing_secrets(db, tenant))
    return {
        "webhook-id": message_id,
        "webhook-timestamp": str(int(moment.timestamp())),
        "webhook-signature": " ".join(signer.sign(message_id, moment, body) for signer in signers),
    }


def _signing_secrets(db: Database, tenant: str) -> list[str]:
    """Return the secrets to sign with, the current one first. It is made at its first use."""
    previous = sa.case((_columns.previous_until > now(), _columns.previous))
    query = sa.select(_columns.secret, previous).where(_columns.tenant == tenant)
    with db.connect() as connection:
        row = connection.execute(query).first()
        if row is None:
            insert = db.insert(webhook_secrets).values(tenant=tenant, secret=_new_secret())
            connection.execute(insert.on_conflict_do_nothing())
            row = connection.execute(query).one()
    return [secret for secret in row if secret]


def _new_secret() -> str:
    return f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"
