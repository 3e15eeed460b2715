"""Makes a flag of each request field, from its annotation, its traits and its description."""

import csv
import inspect
import io
import json
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from ...client.manifest.forms import FORMS, Form
from ...client.manifest.text import read_text
from ...spec.controls import HINTS
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief, load_json
from ...spec.request import MAX_BODY_BYTES, JobRequest, fields_with
from ...spec.traits import Trait
from ..output import reporting
from . import with_parameters

_WITHOUT_FLAG = fields_with(Trait.NO_REQUEST_FLAG)
_WITH_OFF_FLAG = fields_with(Trait.ON_IN_SOME_MODES)
_FROM_FILE = fields_with(Trait.READ_FROM_FILE)

# The request checks limits and choices itself, so Typer gets only the plain types.
_FLAG_TYPES: dict[Form, Any] = {
    Form.TEXT: str,
    Form.KEYWORD: str,
    Form.INTEGER: int,
    Form.DECIMAL: float,
    Form.SWITCH: bool,
    Form.INTERVAL: tuple[float, float],
    Form.INTEGERS: list[int],
    Form.DECIMALS: str,
    Form.JSON: str,
}
_WRITTEN_AS_JSON = (Form.DECIMALS, Form.JSON)
# These flags take other values than their fields, so the fields' descriptions would mislead.
_HELP = {
    "action": "For forward_dynamics: a JSON, CSV or .npy file with one action in each row.",
    "action_stats": "For real units: a JSON file with q01 and q99, a LeRobot dataset, or "
    "`dataset` for the one that is submitted. With `none`, actions go in as they are.",
    "controls": "All controls as one JSON object, in place of --control.",
    "input": "A file, folder of frames, URL or upload's id: an image that starts the clip, or a "
    "video to continue or to restyle.",
    "views": "All cameras as one JSON list, in place of --view.",
    "lora": "The name of one of the pool's adapters. For a temporary server, NAME=PATH.",
}
_CONTROL_OPTION = re.compile(r"(.*),(weight|preset|format|range)=([^,]*)", re.DOTALL)
_VIEW = re.compile(
    r"(?P<camera>[^=,]+)=(?P<control>.+?)(,input=(?P<input>.+?))?(,prompt=(?P<prompt>.+))?",
    re.DOTALL,
)
_MAX_NEGATIVE_PROMPT_SHOWN = 200


def with_request_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the request flags. It receives those that were given as the dict `fields`.

    If the command has a parameter with a field's name, such as the engine's `model`, that
    parameter receives the flag's value too.
    """
    flags = {parameter.name: parameter for parameter in _parameters()}
    own = inspect.signature(command, eval_str=True).parameters
    kept = [parameter for name, parameter in own.items() if name != "fields" and name not in flags]

    def run(**values: Any) -> None:
        adapters_to_load = None
        adapter, _, path = (values["lora"] or "").partition("=")
        if path and "lora" in own:
            # The command starts a server, which gets the path. The request gets the name.
            adapters_to_load = [values["lora"]]
            values["lora"] = adapter
        with reporting(values.get("as_json", False)):
            fields = _fields_from({name: values.pop(name) for name in flags})
        shared = {name: fields.get(name, own[name].default) for name in own.keys() & flags}
        if "lora" in own:
            shared["lora"] = adapters_to_load
        command(fields=fields, **shared, **values)

    return with_parameters(run, command, [*flags.values(), *kept])


def as_flags(fields: Mapping[str, Any]) -> str:
    """Return the flags that give these values, ready for a shell. Long ones stand as FILE."""
    return shlex.join(word for name, value in fields.items() for word in _words_for(name, value))


def parse_vary(flags: list[str]) -> dict[str, list[str]]:
    """Return the values of each `NAME=A,B`. As in CSV, one with a comma stands in double quotes."""
    vary: dict[str, list[str]] = {}
    for flag in flags:
        name, _, text = flag.partition("=")
        try:
            values = next(csv.reader([text], skipinitialspace=True, strict=True), [])
        except csv.Error:
            values = []
        if not values:
            raise InvalidRequest(f"--vary: {brief(flag)} should look like color=red,blue")
        vary.setdefault(name.strip(" {}"), []).extend(value.strip() for value in values)
    return vary


def text_or_file(name: str, text: str | None, path: Path | None) -> str | None:
    """Return a prompt that may be given on the command line or as `--NAME-file`."""
    if path is None:
        return text
    if text is not None:
        raise InvalidRequest(f"Give the {name.replace('-', ' ')} or --{name}-file, not both")
    try:
        return read_text(path, MAX_BODY_BYTES).strip()
    except OSError as error:
        raise InvalidRequest(f"--{name}-file: cannot read {path}: {error.strerror}") from None
    except InvalidRequest as error:
        raise InvalidRequest(f"--{name}-file: {path} {error}") from None


def _parameters() -> Iterator[inspect.Parameter]:
    """Yield the flag of each field, followed by any further flag that sets the same field."""
    for name, field in JobRequest.model_fields.items():
        if name not in _WITHOUT_FLAG:
            kind = list[str] if name == "speedup" else _FLAG_TYPES[FORMS[name]]
            description = " ".join((field.description or "").split())
            yield _parameter(name, kind, _HELP.get(name, description))
        match name:
            case "negative_prompt":
                text = "Read the negative prompt from this file."
                yield _parameter("negative_prompt_file", Path, text)
            case "controls":
                text = (
                    "A video to follow, as KIND=FILE, or edge or blur to derive one from --input. "
                    "It may go on with ,weight=W ,preset=P ,format=F and ,range=NEAR:FAR. Repeat "
                    "it for several."
                )
                yield _parameter("control", list[str], text)
            case "views":
                text = (
                    "One of several cameras, as CAMERA=CONTROL_FILE. It may go on with ,input=FILE "
                    "and then ,prompt=TEXT. Repeat it for each camera."
                )
                yield _parameter("view", list[str], text)
            case "lora":
                text = "How strongly to apply the adapter. Default: 1."
                yield _parameter("lora_scale", float, text)
            case "use_system_prompt":
                text = "Use no system prompt, even with an input video."
                yield _parameter("no_system_prompt", bool, text)


def _parameter(name: str, kind: Any, text: str) -> inspect.Parameter:
    """Declare a flag that is None if left out. Naming it stops Typer from adding `--no-NAME`."""
    names = _flag(name)
    if name in _WITH_OFF_FLAG:
        names += "/" + _flag(f"no_{name}")
    option = typer.Option(names, help=text.replace("`", ""))
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, keyword, default=None, annotation=Annotated[kind | None, option])


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _fields_from(flags: dict[str, Any]) -> dict[str, Any]:
    """Turn the values of all request flags into the fields that they set."""
    flags["negative_prompt"] = text_or_file(
        "negative-prompt", flags["negative_prompt"], flags.pop("negative_prompt_file")
    )
    if flags.pop("no_system_prompt"):
        flags["use_system_prompt"] = False
    flags["lora"] = _parse_lora(flags["lora"], flags.pop("lora_scale"))
    flags["speedup"] = _parse_speedup(flags["speedup"]) if flags["speedup"] else None
    controls, views = flags.pop("control"), flags.pop("view")
    fields = {name: value for name, value in flags.items() if value is not None}
    for name, value in fields.items():
        if FORMS[name] in _WRITTEN_AS_JSON and name not in _FROM_FILE and isinstance(value, str):
            try:
                fields[name] = load_json(value)
            except InvalidRequest as error:
                raise InvalidRequest(f"{_flag(name)} takes JSON. {error}") from None
    if controls:
        if "controls" in fields:
            raise InvalidRequest("Give --control or --controls, not both")
        fields["controls"] = _parse_controls(controls)
    if views:
        if "views" in fields:
            raise InvalidRequest("Give --view or --views, not both")
        fields["views"] = [_parse_view(view) for view in views]
    return fields


def _parse_speedup(flags: list[str]) -> str:
    """Combine repeated flags. `none` cancels those before it."""
    names: list[str] = []
    for flag in flags:
        if flag == "none":
            names.clear()
        else:
            names += flag.split(",")
    return ",".join(dict.fromkeys(names)) if names else "none"


def _parse_lora(name: str | None, scale: float | None) -> dict[str, Any] | None:
    if name is None:
        if scale is not None:
            raise InvalidRequest("--lora-scale needs --lora, which names the adapter")
        return None
    if "=" in name:
        raise InvalidRequest("--lora takes only a name here; give NAME=PATH to the pool's workers")
    return {"name": name} if scale is None else {"name": name, "scale": scale}


def _parse_controls(flags: list[str]) -> dict[str, dict[str, Any]]:
    """Parse each `KIND` or `KIND=FILE`, which may go on with options such as `,weight=W`."""
    controls: dict[str, dict[str, Any]] = {}
    for flag in flags:
        rest, options = flag, {}
        while option := _CONTROL_OPTION.fullmatch(rest):
            rest, key, value = option.groups()
            options[key] = _parse_range(value) if key == "range" else value
        hint, _, file = rest.partition("=")
        if hint not in HINTS or hint in controls:
            raise InvalidRequest(
                f"--control: {brief(flag)} is not like edge, or depth=FILE,weight=2; give each of "
                f"{', '.join(HINTS)} at most once"
            )
        controls[hint] = {"input": file, **options} if file else options
    return controls


def _parse_view(flag: str) -> dict[str, str]:
    view = _VIEW.fullmatch(flag)
    # A caption runs to the flag's end, so an input behind it would become a part of it.
    if view is None or ",input=" in (view["prompt"] or ""):
        raise InvalidRequest(
            f"--view: {brief(flag)} is not like CAMERA=CONTROL_FILE,input=FILE,prompt=TEXT; the "
            "last two may be left out, and come in that order"
        )
    return {key: value for key, value in view.groupdict().items() if value is not None}


def _parse_range(text: str) -> list[str]:
    ends = text.split(":")
    if len(ends) != 2:
        raise InvalidRequest(f"--control: range={brief(text)} should look like range=0.5:20")
    return ends


def _words_for(name: str, value: Any) -> list[str]:
    """Return the words of the flags that set a request field, or a command's own option."""
    flag, form = _flag(name), FORMS.get(name)
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)
    match name:
        case "use_system_prompt" if not value:
            return ["--no-system-prompt"]
        case "negative_prompt" if len(text) > _MAX_NEGATIVE_PROMPT_SHOWN or not text.isprintable():
            return ["--negative-prompt-file", "FILE"]
        case "lora":
            return [flag, value["name"], "--lora-scale", str(value.get("scale", 1))]
        case "controls":
            return _repeated("--control", [_control_text(*control) for control in value.items()])
        case "vary":
            return _repeated(flag, [_vary_text(*varied) for varied in value.items()])
        case "metadata_columns":
            return _repeated("--metadata-column", value)
    if name in _WITH_OFF_FLAG and not value:
        return [_flag(f"no_{name}")]
    if isinstance(value, bool):
        return [flag] if value and name not in _WITHOUT_FLAG else []
    if form is Form.INTERVAL:
        return [flag, *map(str, value)]
    if not isinstance(value, list):
        return [flag, text]
    if name in _FROM_FILE:
        return [flag, "FILE"]
    if form in _WRITTEN_AS_JSON:
        return [flag, json.dumps(value)]
    return _repeated(flag, value)


def _repeated(flag: str, values: list[Any]) -> list[str]:
    return [word for value in values for word in (flag, str(value))]


def _control_text(hint: str, control: Mapping[str, Any]) -> str:
    text = f"{hint}={control['input']}" if control.get("input") else hint
    for key in "weight", "preset", "format":
        if control.get(key) is not None:
            text += f",{key}={control[key]}"
    if control.get("range"):
        text += ",range={}:{}".format(*control["range"])
    return text


def _vary_text(name: str, values: list[str]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(values)
    return f"{name}={line.getvalue()}"
