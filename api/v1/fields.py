"""Translates vLLM-Omni's fields into a request. One that changes nothing here gets a warning."""

import math
from collections.abc import Callable, Iterable
from typing import Annotated, Any, get_args, get_origin

from starlette.datastructures import UploadFile

from ...spec.card import ModelCard
from ...spec.errors import InvalidRequest
from ...spec.jsontext import MAX_DEPTH, brief, check_json
from ...spec.multiview import without_idle_fields
from ...spec.request import JobRequest, nearest_field, parse_request
from ...spec.rollout import frame_size_of
from ...spec.sizes import GRID, MAX_SIDE, AspectRatio, frame_size, nearest_ratio
from ...spec.timing import frame_rate
from ...spec.upload import Source, Sources, Upload, with_inputs
from .actions import translate_actions
from .controls import translate_controls, translate_options
from .values import PIXEL_SIZE, Fields, as_list, as_number, as_object
from .views import VIEW_UPLOADS, translate_views

_EXTRAS = ("extra_args", "extra_params")
_ALIASES = {
    "sound_gen": "generate_sound",
    "audio_duration": "sound_duration",
    "frame_rate": "fps",
    "max_prompt_tokens": "max_sequence_length",
    "per_view_negative_prompt": "negative_prompt",
}

# vLLM-Omni obeys these, so ignoring one would give its caller another clip than it asked for.
_UNSUPPORTED = {
    "num_outputs_per_prompt": "a call makes one video; send one for each seed, or n for images",
    "enable_frame_interpolation": "reelq interpolates no frames; ask for a higher fps",
    "show_input": "reelq returns the clip alone",
    "show_control_condition": "reelq returns the clip alone; a derived control is an artifact",
}
_MAX_NAMED = 20
_SHORTEST_VIDEO = 5


def _is_optional_tuple(annotation: object) -> bool:
    options = get_args(annotation)
    if type(None) not in options:
        return False
    kind = options[0]
    if get_origin(kind) is Annotated:
        kind = get_args(kind)[0]
    return get_origin(kind) is tuple


# A form may write these as `0,1` or `[0, 1]`.
_TUPLE_FIELDS = {
    name for name, field in JobRequest.model_fields.items() if _is_optional_tuple(field.annotation)
}


def from_form(items: Iterable[tuple[str, str | UploadFile]]) -> Fields:
    """Turn `a[b]` into objects and `a[]` into lists, as the OpenAI SDK does. Skip empty values."""
    fields: Fields = {}
    for name, value in items:
        if value == "" or (isinstance(value, UploadFile) and not value.filename and not value.size):
            continue
        is_item = name.endswith("[]") or name == VIEW_UPLOADS
        *parents, last = name.removesuffix("[]").replace("]", "").split("[", MAX_DEPTH)
        place = fields
        for parent in parents:
            place[parent] = as_object(parent, place.get(parent, {}))
            place = place[parent]
        if is_item:
            place[last] = [*as_list(place.get(last, [])), value]
        elif isinstance(place.get(last), UploadFile):
            raise InvalidRequest(f"{name[:60]}: Cosmos 3 starts from one file, and this has more")
        else:
            place[last] = value
    return fields


class Translation:
    """A request and its warnings. Bad fields are refused here, before any input is fetched."""

    def __init__(
        self,
        given: Fields,
        *,
        image: bool,
        has_control_file: bool = False,
        view_files: int = 0,
        card_of: Callable[[Fields], ModelCard | None] = lambda _: None,
    ) -> None:
        """`card_of` gives the card of the pool that some fields name, if it has one."""
        self.warnings: list[str] = []
        self._unread = _merged(given)
        _refuse_observations(self._unread)
        _refuse_sessions(self._unread)
        card = card_of(self._unread) if "action" in self._unread else None
        causal = card if card and card.architecture.causal else None
        with_actions = bool(self._unread.get("action_mode") or causal)
        self._action_size = translate_actions(self._unread, causal) if with_actions else None
        self.view_sources = translate_views(self._unread, view_files)
        self.control_sources = translate_controls(self._unread, has_control_file)
        if "views" in self._unread:
            translate_options(self._unread)
            self._unread = without_idle_fields(self._unread)
        self._fields = {
            name: self._unread.pop(name) for name in JobRequest.model_fields.keys() & self._unread
        }
        self._seconds = None if image or with_actions else self._take_number("seconds")
        self._read_size()
        self._read_structured()
        self._read_lora()
        self._read_codec_and_device()
        self._refuse_unsupported()
        self._warn_of_unknown(list(self._unread))
        if image:
            self._fields["num_frames"] = 1
        self.request = parse_request(self._fields)
        if self.request.num_frames == 1 and not image:
            self.warnings.append(f"num_frames was raised to {_SHORTEST_VIDEO}, the shortest video")
            self._change(num_frames=_SHORTEST_VIDEO)

    def add_file(self, name: str, upload: Upload) -> None:
        """Replace the placeholder of a control or of a view's file with its upload."""
        self._change(**with_inputs(self._fields, {name: upload.id}))

    def add_input(self, upload: Upload) -> None:
        self._change(input=upload.id)

    def complete(self, card: ModelCard, sources: Sources) -> None:
        """Add what depends on the model's defaults and on the inputs."""
        request = self.request
        if self._seconds and request.num_frames is None:
            frames = int(self._seconds * frame_rate(request, sources, card.defaults.fps))
            self._change(num_frames=max(frames, _SHORTEST_VIDEO))
        if source := sources.get("input"):
            # Edge, the only model without a gated MLP, keeps to its tier as in vLLM-Omni.
            shaped = request.size or request.aspect_ratio or request.action_mode or request.controls
            if not shaped and card.architecture.transformer.gated:
                self._change(size=_shaped_like(source, math.prod(frame_size(card.defaults.size))))
            if self._action_size:
                made = "{}x{}".format(*frame_size_of(request, card, source))
                if made != self._action_size:
                    self.warnings.append(
                        f"size is {made}, not {self._action_size}: with action_mode the input is "
                        "only scaled down to fit its tier, and no padding is returned"
                    )

    def _change(self, **fields: Any) -> None:
        self._fields |= fields
        self.request = parse_request(self._fields)

    def _take_number(self, name: str) -> float | None:
        """Remove a field that must be a number above 0, and return it if it was given."""
        value = self._unread.pop(name, None)
        if value is None:
            return None
        number = as_number(value)
        if not number:
            raise InvalidRequest(f"{name}: {brief(value)} is not a number above 0")
        return number

    def _read_size(self) -> None:
        width, height = self._take_number("width"), self._take_number("height")
        size = self._fields.pop("size", "auto")
        if size == "auto" and width and height:
            size = f"{int(width)}x{int(height)}"
        elif size == "auto" and (width or height):
            raise InvalidRequest("width and height: give both, or give size")
        ratios = list(get_args(AspectRatio))
        pixels = PIXEL_SIZE.fullmatch(str(size))
        if pixels:
            given = int(pixels[1]), int(pixels[2])
            width, height = _rounded_down(given[0]), _rounded_down(given[1])
            if (width, height) != given:
                size = f"{width}x{height}"
                self.warnings.append(f"size was rounded down from {pixels[0]} to {size}")
            ratios = [nearest_ratio(width, max(height, 1))]
        if size != "auto":
            self._fields["size"] = size

        asked = self._fields.pop("aspect_ratio", None)
        if asked is None:
            return
        ratio = str(asked).replace(",", ":")
        if ratio in ratios:
            self._fields["aspect_ratio"] = ratio
        elif pixels:
            self.warnings.append(f"aspect_ratio {brief(asked)} has no effect beside size {size}")
        else:
            raise InvalidRequest(f"aspect_ratio: {brief(asked)} is not one of {', '.join(ratios)}")

    def _read_structured(self) -> None:
        fields = self._fields
        for name in fields.keys() & _TUPLE_FIELDS:
            fields[name] = as_list(fields[name])
        if "metadata" in fields:
            fields["metadata"] = as_object("metadata", fields["metadata"])
        if user := self._unread.pop("user", None):
            fields["metadata"] = {"user": user} | fields.get("metadata", {})

    def _read_lora(self) -> None:
        """Read `lora`. vLLM-Omni needs a path too, but here the name alone picks the adapter."""
        if stray := [name for name in self._unread if name.startswith("lora_")]:
            raise InvalidRequest(f'{stray[0][:60]}: send lora as {{"name": "...", "scale": 1}}')
        if "lora" not in self._fields:
            return
        given = as_object("lora", self._fields["lora"])
        given = {
            name.removeprefix("lora_"): value for name, value in given.items() if value is not None
        }
        lora = {"name": given.pop("adapter")} if "adapter" in given else {}
        for name in ("name", "scale"):
            if name in given:
                lora[name] = given.pop(name)
        self._fields["lora"] = lora
        if given:
            self.warnings.append(
                f"lora: {', '.join(given)[:60]} has no effect, since the name picks one of the "
                "pool's adapters"
            )

    def _read_codec_and_device(self) -> None:
        codec = as_object("video_codec_options", self._unread.pop("video_codec_options", {}))
        if "crf" in codec:
            self._fields["crf"] = codec.pop("crf")
        self._warn_of_unknown([f"video_codec_options.{name}" for name in codec])
        if self._unread.pop("generator_device", "cpu") != "cpu":
            self.warnings.append("generator_device has no effect: noise is drawn on the CPU")

    def _refuse_unsupported(self) -> None:
        """Refuse an unknown field that asks for something which the clip would then lack."""
        for name in list(self._unread):
            if name in _UNSUPPORTED:
                usual = "1" if name == "num_outputs_per_prompt" else "false"
                if str(self._unread.pop(name)).lower() != usual:
                    raise InvalidRequest(f"{name}: {_UNSUPPORTED[name]}")
        for name in list(self._unread)[:_MAX_NAMED]:
            meant = nearest_field(name)
            if meant and meant not in self._fields:
                raise InvalidRequest(f"{name[:60]}: unknown field; did you mean {meant}?")

    def _warn_of_unknown(self, unknown: list[str]) -> None:
        for name in unknown[:_MAX_NAMED]:
            meant = nearest_field(name)
            hint = f"; did you mean {meant}?" if meant else ""
            self.warnings.append(f"{name[:60]} is not a field of reelq, and was ignored{hint}")
        if more := len(unknown[_MAX_NAMED:]):
            self.warnings.append(f"{more} more unknown fields were ignored")


def _merged(given: Fields) -> Fields:
    """Merge `extra_args` and `extra_params` into the other fields, which they override."""
    extras = [as_object(name, given[name]) for name in _EXTRAS if given.get(name) is not None]
    fields = {}
    for part in (given, *extras):
        for name, value in part.items():
            if value is not None and name not in _EXTRAS:
                fields[_ALIASES.get(name, name)] = value
    check_json(fields)
    _refuse_files(fields)
    return fields


def _refuse_files(value: object, name: str = "") -> None:
    if isinstance(value, UploadFile):
        raise InvalidRequest(
            f"{name[:60]}: this is a file; send text with --form-string, and an image or video "
            "as input_reference"
        )
    if isinstance(value, dict):
        for key, item in value.items():
            _refuse_files(item, name or key)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            _refuse_files(item, name or str(index))


def _refuse_observations(fields: Fields) -> None:
    for name in ("robot_obs", "observation"):
        if fields.get(name, False) not in (False, "false"):
            raise InvalidRequest(
                f"{name}: reelq has no observations outside the OpenPI websocket. Use vLLM-Omni "
                "for this request"
            )


def _refuse_sessions(fields: Fields) -> None:
    """Refuse a call that continues a causal model's session. One that starts it is a whole clip."""
    if str(fields.pop("reset", True)).lower() != "true":
        raise InvalidRequest(
            "reset: reelq keeps no session between calls; send the whole clip's control or "
            "actions in one call"
        )
    fields.pop("session_id", None)
    fields.pop("close_session", None)


def _rounded_down(side: int) -> int:
    """Round a side down to the grid. One that is too short stays, to be refused as it was given."""
    return side if side < GRID else side - side % GRID


def _shaped_like(source: Source, area: int) -> str:
    """Return a frame size of about `area` pixels, with the source's aspect ratio."""
    ratio = source.width / source.height
    sides = (round(math.sqrt(area * factor)) // GRID * GRID for factor in (ratio, 1 / ratio))
    return "x".join(str(min(max(side, GRID), MAX_SIDE)) for side in sides)
