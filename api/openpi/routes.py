"""The websocket routes. Each observation becomes an interactive job, and its actions the answer."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import numpy as np
from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from numpy.typing import NDArray

from ...jobs.auth.keys import Unauthorized
from ...jobs.errors import Broken, Unavailable
from ...jobs.service import JobService
from ...jobs.storage import observations
from ...spec.errors import InvalidRequest, ReelqError
from ...spec.jsontext import brief
from ...spec.request import JobRequest, parse_request
from ..capacity import in_tenant_thread, slot_of
from ..dependencies import Caller, Service, identify
from ..v1.calls import run_jobs
from . import droid
from .messages import pack, unpack

router = APIRouter()

_QUERY_FIELDS = (
    "pool",
    "model",
    "seed",
    "guardrails",
    "speedup",
    "attention_tolerance",
    "num_inference_steps",
    "guidance_scale",
    "guidance_interval",
    "flow_shift",
    "action_chunk_size",
    "format_prompt_as_json",
)


@router.websocket("/v1/realtime/robot/openpi")
async def as_vllm_omni(socket: WebSocket, caller: Caller, service: Service) -> None:
    """Serve vLLM-Omni's path, where an answer is the array of actions."""
    await _Connection(socket, service).serve(lambda actions: actions)


@router.websocket("/")
async def as_openpi(socket: WebSocket, caller: Caller, service: Service) -> None:
    """Serve a client that knows only a host and a port. Its answers are maps."""
    # The first name is that of OpenPI's own server, and the second that of NVIDIA's.
    await _Connection(socket, service).serve(lambda rows: {"actions": rows, "action": rows})


class _Connection:
    """One client's websocket. Creating it checks the parameters and reserves capacity."""

    def __init__(self, socket: WebSocket, service: JobService) -> None:
        self._socket, self._service, self._slot = socket, service, slot_of(socket)
        if unknown := [name for name in socket.query_params if name not in _QUERY_FIELDS]:
            known = ", ".join(_QUERY_FIELDS)
            raise InvalidRequest(f"{brief(unknown[0])} is not a parameter here; use {known}")
        self._fields: dict[str, Any] = droid.REQUEST | dict(socket.query_params)
        if interval := self._fields.get("guidance_interval"):
            self._fields["guidance_interval"] = interval.strip("[]").split(",")
        self._trial_request = self._request("A check of the parameters", observations.new_id())
        self._slot.hold(self._slot.capacity.robots, 1)
        self._slot.start_waiting()

    async def serve(self, wrap: Callable[[NDArray[np.float32]], object]) -> None:
        """Answer messages until the client leaves. `wrap` turns actions into an answer."""
        socket = self._socket
        self._fields["pool"] = await in_tenant_thread(socket, self._pool)
        await socket.accept()
        self._next_message = asyncio.ensure_future(socket.receive())
        try:
            await socket.send_bytes(pack(droid.METADATA))
            while True:
                message = await self._next_message
                if message["type"] != "websocket.receive":
                    return
                # Listening during a call is how we notice that the client has gone.
                self._next_message = asyncio.ensure_future(socket.receive())
                try:
                    answer = await self._answer(message.get("bytes"), wrap)
                    await socket.send_bytes(pack(answer))
                except ReelqError as error:
                    # Clients raise an error on a text answer, and would take bytes for actions.
                    await socket.send_text(f"{error.code}: {error.message}")
                    if isinstance(error, Unauthorized):
                        return await socket.close(1008)
                finally:
                    self._slot.hold(self._slot.capacity.memory, 0)
        except WebSocketDisconnect:
            pass
        finally:
            self._next_message.cancel()

    async def _answer(
        self, data: bytes | None, wrap: Callable[[NDArray[np.float32]], object]
    ) -> object:
        socket, service = self._socket, self._service
        caller = await identify(socket)  # The key may have been revoked since the handshake.
        if data is None:
            raise InvalidRequest("The message is text; send MessagePack in a binary message")
        self._slot.hold(self._slot.capacity.memory, 2 * len(data))
        message = await in_tenant_thread(socket, unpack, data)
        endpoint = message.get("endpoint")
        if isinstance(endpoint, str) and endpoint == "reset":  # It could also be an array.
            return {"status": "reset successful"}  # No call depends on an earlier one.
        observation = await in_tenant_thread(socket, droid.Observation.of, message)
        name = observations.new_id()
        request = self._request(observation.prompt, name)
        db, store = service.db, service.store
        try:
            await in_tenant_thread(
                socket, observations.put, db, store, name, observation.picture, observation.state
            )
            (job,) = await run_jobs(
                socket, caller, service, [request], self._while_open, observed=True
            )
        finally:
            with suppress(Unavailable, Broken):  # Upkeep deletes it later.
                await asyncio.shield(asyncio.to_thread(observations.delete, db, store, name))
        actions = await in_tenant_thread(socket, service.actions, job.id, None)
        return wrap(droid.for_robot(actions))

    async def _while_open(self, work: Awaitable[None]) -> None:
        """Await `work`, but raise `WebSocketDisconnect` if the client leaves first."""
        working = asyncio.ensure_future(work)
        try:
            either: list[asyncio.Future[Any]] = [working, self._next_message]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if (
                self._next_message.done()
                and self._next_message.result()["type"] != "websocket.receive"
            ):
                raise WebSocketDisconnect
            await working
        finally:
            working.cancel()

    def _request(self, prompt: str, observation: str) -> JobRequest:
        return parse_request(self._fields | {"prompt": prompt, "input": observation})

    def _pool(self) -> str:
        """Find a pool with a DROID policy. Another model's numbers would reach the arm as
        angles."""
        model, pool = self._trial_request.model, self._trial_request.pool
        self._service.router.route(model, pool)
        for name, card in self._service.router.cards().items():
            fits = pool in (None, name) and (model is None or card.answers_to(model))
            if fits and card.policy and card.policy.drives_droid:
                return name
        where = "No pool that this URL names" if model or pool else "No pool"
        raise InvalidRequest(
            f"{where} serves a DROID policy; start a worker with one, such as "
            "nvidia/Cosmos3-Nano-Policy-DROID, or declare yours in its reelq.json"
        )
