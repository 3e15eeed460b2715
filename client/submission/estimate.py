"""Asks the server what a table's rows would cost, and which of them its model cannot run."""

import hashlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...spec.batch import Estimate, InputShape, JobWarning, WarningCounter
from ...spec.prompts import plain_text, unknown_words
from ...spec.upload import inputs_of, with_inputs
from ...spec.views import captions_of
from ..calls import JSON, body_of, in_calls
from ..manifest.files import is_upload, is_url, with_stand_ins
from ..manifest.manifest import Table
from ..manifest.spool import Shape
from ..session import Session
from .shapes import shape_of_input

_SHAPES_PER_PAGE = 1000


@dataclass(frozen=True)
class Forecast:
    """What it would take to render those of a manifest's good rows that have no clip yet."""

    model: str
    clips: int
    gpu_hours: float
    bytes: int
    measured: bool
    """True if the estimate rests on the pool's recent jobs, false if on figures for an H100."""
    unknown_lengths: int
    """How many clips of the manifest follow a video whose length is unknown until its upload."""
    warnings: list[JobWarning]
    """Those warnings of the rows' jobs that can be known before they run."""


class Pricing:
    """The server's estimate for a table.

    Making one notes in the table what each shape of request costs, or why it cannot run. With
    `probe`, it reads the size and length of the videos that have yet to be uploaded.
    """

    def __init__(
        self, session: Session, table: Table, destination: Mapping[str, str], probe: bool
    ) -> None:
        self._session, self._table, self._destination = session, table, destination
        self._probe = probe
        self._warnings, self._unknown_lengths = WarningCounter(), 0
        shapes = table.rows.shapes()
        # Even without a good row there is one call, which finds the model.
        self._answer = self._ask([], {})
        while page := list(itertools.islice(shapes, _SHAPES_PER_PAGE)):
            self._price(page)

    def forecast(self, is_left: Iterable[int]) -> Forecast:
        """Sum up the clips for which `is_left`, which follows the table's order, is true."""
        clips, seconds, size = 0, 0.0, 0
        for cost in itertools.compress(self._table.rows.costs(), is_left):
            clips += 1
            seconds += cost.gpu_seconds
            size += cost.bytes
        model = self._answer.model
        for clip in self._table.rows.clips():
            self._warnings.add(_prompt_warnings(clip, model, self._answer.vocabulary), clip["id"])
        return Forecast(
            model=model,
            clips=clips,
            gpu_hours=seconds / 3600,
            bytes=size,
            measured=self._answer.measured,
            unknown_lengths=self._unknown_lengths,
            warnings=self._warnings.counts(),
        )

    def _price(self, shapes: list[Shape]) -> None:
        inputs: dict[str, InputShape] = {}
        requests = [self._request_for(shape, inputs) for shape in shapes]
        costs = [cost for call in in_calls(requests) for cost in self._ask(call, inputs).data]
        for shape, cost in zip(shapes, costs, strict=True):
            self._warnings.add(cost.warnings, shape.example_id, shape.clips)
            self._table.rows.note_cost(shape.key, cost)

    def _request_for(self, shape: Shape, inputs: dict[str, InputShape]) -> dict[str, Any]:
        """Return the request with an id for each file, and describe in `inputs` those it can."""
        request, described = with_stand_ins(shape.request), {}
        given = inputs_of(shape.request)
        files = {name: file for name, file in given.items() if not is_upload(file)}
        for name, file in files.items():
            if not self._probe or is_url(file):
                continue
            if found := shape_of_input(Path(file)):
                kind = "video" if found.num_frames > 1 else "image"
                described[name] = f"{kind}_{hashlib.sha256(file.encode()).hexdigest()[:32]}"
                inputs[described[name]] = found
        has_controls = "controls" in request or "views" in request
        follows_video = has_controls or request.get("action_mode") == "inverse_dynamics"
        if follows_video and len(described) < len(files):
            self._unknown_lengths += shape.clips
        return with_inputs(request, described)

    def _ask(self, requests: list[bytes], inputs: dict[str, InputShape]) -> Estimate:
        defaults = {**self._table.shared, "as_release": self._table.release}
        fields = {**self._destination, "defaults": defaults, "inputs": inputs}
        body = body_of(fields, "requests", requests)
        return self._session.ask(Estimate, "POST", "/batches/estimate", content=body, headers=JSON)


def _prompt_warnings(
    clip: dict[str, Any], model: str, vocabulary: Collection[str]
) -> Iterator[str]:
    """Yield the warnings that a prompt is sure to get. Each word is at least one token."""
    texts = [plain_text(prompt) for prompt in captions_of(clip).values() or [clip["prompt"]]]
    limit = clip.get("max_sequence_length")
    words = max(len(text.split()) for text in texts)
    if limit and words > limit:
        yield (
            f"prompt has {words} words, and will be cut to {limit} tokens; raise "
            "max_sequence_length to keep it whole"
        )
    if "action_mode" not in clip:  # Such a prompt is wrapped in further words.
        yield from unknown_words(" ".join(texts), model, vocabulary)
