"""Translates vLLM-Omni's fields into a request. One that changes nothing here gets a warning."""

import math
import re
from collections.abc import Iterable
from typing import Any, get_args

from starlette.datastructures import UploadFile

from ...spec.card import ModelCard
from ...spec.controls import input_name
from ...spec.errors import InvalidRequest
from ...spec.jsontext import MAX_DEPTH, brief, check_json, load_json
from ...spec.request import MAX_BODY_BYTES, JobRequest, nearest_field, parse_request
from ...spec.rollout import frame_size_of
from ...spec.sizes import GRID, MAX_SIDE, AspectRatio, frame_size, nearest_ratio
from ...spec.timing import frame_rate
from ...spec.upload import Source, Sources, Upload, with_inputs
from ..wire import TooLarge
from .actions import translate_actions
from .controls import translate_controls

Fields = dict[str, Any]

_EXTRAS = ("extra_args", "extra_params")
_ALIASES = {"sound_gen": "generate_sound", "audio_duration": "sound_duration", "frame_rate": "fps"}
_LISTS = ("guidance_interval", "control_guidance_interval", "condition_frame_indexes_vision")
# vLLM-Omni obeys these, so ignoring one would give its caller another clip than it asked for.
_UNSUPPORTED = {
    "num_outputs_per_prompt": "a call makes one video; send one for each seed, or n for images",
    "enable_frame_interpolation": "reelq interpolates no frames; ask for a higher fps",
    "show_input": "reelq returns the clip alone",
    "show_control_condition": "reelq returns the clip alone; a derived control is an artifact",
}
_MAX_NAMED = 20
_SHORTEST_VIDEO = 5


def from_form(items: Iterable[tuple[str, str | UploadFile]]) -> Fields:
    """Turn `a[b]` into objects and `a[]` into lists, as the OpenAI SDK does. Skip empty values."""
    fields: Fields = {}
    text = 0
    for name, value in items:
        if value == "" or (isinstance(value, UploadFile) and not value.filename and not value.size):
            continue
        if isinstance(value, str):
            text += len(name) + len(value)
            if text > MAX_BODY_BYTES:
                raise TooLarge(f"The form has over {MAX_BODY_BYTES:,} characters; send less")
        is_item = name.endswith("[]")
        *parents, last = name.removesuffix("[]").replace("]", "").split("[", MAX_DEPTH)
        place = fields
        for parent in parents:
            place[parent] = as_object(parent, place.get(parent, {}))
            place = place[parent]
        if is_item:
            place[last] = [*_as_list(place.get(last, [])), value]
        elif isinstance(place.get(last), UploadFile):
            raise InvalidRequest(f"{name[:60]}: Cosmos 3 starts from one file, and this has more")
        else:
            place[last] = value
    return fields


def as_object(name: str, value: object) -> Fields:
    """Read a field that holds a JSON object. A form sends the object as text."""
    if isinstance(value, str):
        try:
            value = load_json(value)
        except InvalidRequest as error:
            raise InvalidRequest(f"{name[:60]}: this takes a JSON object. {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequest(f"{name[:60]}: {brief(value)} is not a JSON object")
    return value


class Translation:
    """A request and its warnings. Bad fields are refused here, before any input is fetched."""

    def __init__(self, given: Fields, *, image: bool, has_control_file: bool = False) -> None:
        self.warnings: list[str] = []
        self._rest = _merged(given)
        _refuse_observations(self._rest)
        with_actions = bool(self._rest.get("action_mode"))
        self._action_size = translate_actions(self._rest) if with_actions else None
        self.control_sources = translate_controls(self._rest, has_control_file)
        self._fields = {
            name: self._rest.pop(name) for name in JobRequest.model_fields.keys() & self._rest
        }
        self._seconds = None if image or with_actions else self._number("seconds")
        self._read_size()
        self._read_structured()
        self._read_lora()
        self._read_hints()
        self._refuse_unmet()
        self._warn_of(list(self._rest))
        if image:
            self._fields["num_frames"] = 1
        self.request = parse_request(self._fields)
        if self.request.num_frames == 1 and not image:
            self.warnings.append(f"num_frames was raised to {_SHORTEST_VIDEO}, the shortest video")
            self._change(num_frames=_SHORTEST_VIDEO)

    def add_control(self, hint: str, upload: Upload) -> None:
        self._change(**with_inputs(self._fields, {input_name(hint): upload.id}))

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

    def _number(self, name: str) -> float | None:
        if (value := self._rest.pop(name, None)) is None:
            return None
        if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,20})?", str(value)) or not float(value):
            raise InvalidRequest(f"{name}: {brief(value)} is not a number above 0")
        return float(value)

    def _read_size(self) -> None:
        width, height = self._number("width"), self._number("height")
        size = self._fields.pop("size", "auto")
        if size == "auto" and width and height:
            size = f"{int(width)}x{int(height)}"
        elif size == "auto" and (width or height):
            raise InvalidRequest("width and height: give both, or give size")
        shapes = list(get_args(AspectRatio))
        if match := re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})", str(size)):
            sides = [side - side % GRID or side for side in map(int, match.groups())]
            if sides != [*map(int, match.groups())]:
                size = "{}x{}".format(*sides)
                self.warnings.append(f"size was rounded down from {match[0]} to {size}")
            shapes = [nearest_ratio(sides[0], sides[1] or 1)]
        if size != "auto":
            self._fields["size"] = size
        if (asked := self._fields.pop("aspect_ratio", None)) is None:
            return
        if (ratio := str(asked).replace(",", ":")) in shapes:
            self._fields["aspect_ratio"] = ratio
        elif match:
            self.warnings.append(f"aspect_ratio {brief(asked)} has no effect beside size {size}")
        else:
            raise InvalidRequest(f"aspect_ratio: {brief(asked)} is not one of {', '.join(shapes)}")

    def _read_structured(self) -> None:
        fields = self._fields
        for name in fields.keys() & _LISTS:
            fields[name] = _as_list(fields[name])
        if "metadata" in fields:
            fields["metadata"] = as_object("metadata", fields["metadata"])
        if user := self._rest.pop("user", None):
            fields["metadata"] = {"user": user} | fields.get("metadata", {})

    def _read_lora(self) -> None:
        """vLLM-Omni needs a path too. Here the name alone picks one of the pool's adapters."""
        if stray := [name for name in self._rest if name.startswith("lora_")]:
            raise InvalidRequest(f'{stray[0][:60]}: send lora as {{"name": "...", "scale": 1}}')
        if "lora" not in self._fields:
            return
        given = as_object("lora", self._fields["lora"])
        given = {
            name.removeprefix("lora_"): value for name, value in given.items() if value is not None
        }
        lora = {"name": given.pop("adapter")} if "adapter" in given else {}
        self._fields["lora"] = lora | {
            name: given.pop(name) for name in given.keys() & {"name", "scale"}
        }
        if given:
            self.warnings.append(
                f"lora: {', '.join(given)[:60]} has no effect, since the name picks one of the "
                "pool's adapters"
            )

    def _read_hints(self) -> None:
        codec = as_object("video_codec_options", self._rest.pop("video_codec_options", {}))
        if "crf" in codec:
            self._fields["crf"] = codec.pop("crf")
        self._warn_of([f"video_codec_options.{name}" for name in codec])
        if self._rest.pop("generator_device", "cpu") != "cpu":
            self.warnings.append("generator_device has no effect: noise is drawn on the CPU")

    def _refuse_unmet(self) -> None:
        """Refuse an unknown field that asks for something which the clip would then lack."""
        for name in list(self._rest):
            if name in _UNSUPPORTED:
                usual = "1" if name == "num_outputs_per_prompt" else "false"
                if str(self._rest.pop(name)).lower() != usual:
                    raise InvalidRequest(f"{name}: {_UNSUPPORTED[name]}")
        for name in list(self._rest)[:_MAX_NAMED]:
            if (meant := nearest_field(name)) and meant not in self._fields:
                raise InvalidRequest(f"{name[:60]}: unknown field; did you mean {meant}?")

    def _warn_of(self, unknown: list[str]) -> None:
        for name in unknown[:_MAX_NAMED]:
            meant = nearest_field(name)
            hint = f"; did you mean {meant}?" if meant else ""
            self.warnings.append(f"{name[:60]} is not a field of reelq, and was ignored{hint}")
        if more := len(unknown[_MAX_NAMED:]):
            self.warnings.append(f"{more} more unknown fields were ignored")


def _merged(given: Fields) -> Fields:
    """Merge `extra_args` and `extra_params` into the other fields, which they override."""
    extras = [as_object(name, given[name]) for name in _EXTRAS if given.get(name) is not None]
    fields = {
        _ALIASES.get(name, name): value
        for part in (given, *extras)
        for name, value in part.items()
        if value is not None and name not in _EXTRAS
    }
    check_json(fields)
    _refuse_files(fields)
    return fields


def _refuse_files(value: object, name: str = "") -> None:
    if isinstance(value, UploadFile):
        raise InvalidRequest(
            f"{name[:60]}: this is a file; send text with --form-string, and an image or video "
            "as input_reference"
        )
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _refuse_files(item, name or str(key))


def _refuse_observations(fields: Fields) -> None:
    for name in ("robot_obs", "observation"):
        if fields.get(name, False) not in (False, "false"):
            raise InvalidRequest(
                f"{name}: reelq has no observations outside the OpenPI websocket. Use vLLM-Omni "
                "for this request"
            )


def _as_list(value: object) -> list[Any]:
    """Read a list that may be given as a list, as one value, or as `0,1` or `[0, 1]`."""
    if isinstance(value, str):
        return re.findall(r"[^\s,\[\]()]+", value)
    return value if isinstance(value, list) else [value]


def _shaped_like(source: Source, area: int) -> str:
    ratio = source.width / source.height
    sides = (round(math.sqrt(area * factor)) // GRID * GRID for factor in (ratio, 1 / ratio))
    return "x".join(str(min(max(side, GRID), MAX_SIDE)) for side in sides)
