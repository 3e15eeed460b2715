"""The calls that only commands need. They are not part of the public interface."""

from urllib.parse import quote

import httpx
from pydantic import RootModel

from ..spec.admin import Attempt, Attempts, Worker, Workers
from ..spec.job import Job, Tenant
from ..spec.keys import CreatedKey, Key, Keys, Limits, NewKey, TenantUsage
from .client import Client
from .errors import ApiError


class AdminClient(Client):
    """A `Client` that also has the routes for workers, keys, usage, attempts and uploads."""

    def workers(self) -> Workers:
        return self._session.ask(Workers, "GET", "/admin/workers")

    def set_drained(self, name: str, drained: bool) -> Worker:
        path = f"/admin/workers/{_segment(name)}/{'drain' if drained else 'resume'}"
        return self._session.ask(Worker, "POST", path)

    def forget_worker(self, name: str) -> None:
        self._session.call("POST", f"/admin/workers/{_segment(name)}/forget", httpx.Response.read)

    def attempts(self, job: Job) -> list[Attempt]:
        return self._session.ask(Attempts, "GET", f"/jobs/{job.id}/attempts").data

    def has_upload(self, upload: str) -> bool:
        try:
            return self._session.call("GET", f"/uploads/{_segment(upload)}", lambda response: True)
        except ApiError as error:
            if error.status != 404:
                raise
            return False

    def usage(self, tenant: str | None) -> TenantUsage:
        query = {"tenant": tenant} if tenant else None
        return self._session.ask(TenantUsage, "GET", "/usage", params=query)

    def create_key(self, new: NewKey) -> CreatedKey:
        """Create a key. The call is never retried, since that could make a second one."""
        body = new.model_dump(mode="json", exclude_unset=True)
        return self._session.ask(CreatedKey, "POST", "/admin/keys", json=body, retry=False)

    def list_keys(self) -> list[Key]:
        return self._session.ask(Keys, "GET", "/admin/keys").data

    def revoke_key(self, key: str) -> Key:
        return self._session.ask(Key, "POST", "/admin/keys/revoke", json={"key": key})

    def set_limits(self, tenant: str, limits: Limits) -> Tenant:
        path = f"/admin/tenants/{_segment(tenant)}"
        return self._session.ask(RootModel[Tenant], "PATCH", path, json=limits.changes()).root


def _segment(name: str) -> str:
    return quote(name, safe="", errors="replace")
