"""Makes a flag of each request field. They come from the model, so that none is forgotten."""

import csv
import inspect
import io
import json
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from ...client.manifest.text import read_text
from ...spec.actions import ActionStats
from ...spec.controls import HINTS
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief, load_json
from ...spec.request import MAX_BODY_BYTES, JobRequest, Lora
from ..output import reporting
from . import with_parameters

# The prompt is an argument, and --no-guardrails is among the engine's flags.
_NOT_FLAGS = ("prompt", "guardrails")
# These are on by default with controls or actions, so each also has a flag that turns it off.
_ON_WITH_CONTROLS = (
    "use_resolution_template",
    "use_duration_template",
    "emphasize_control_in_prompt",
    "format_prompt_as_json",
)
_HELP = {
    "action": "For forward_dynamics: a JSON, CSV or .npy file with one action in each row.",
    "action_stats": "For real units: a JSON file with q01 and q99, a LeRobot dataset, or "
    "`dataset` for the one that is submitted. With `none`, actions go in as they are.",
    "controls": "All controls as one JSON object, in place of --control.",
    "input": "A file, URL or upload's id: an image that starts the clip, or a video to continue.",
    "lora": "The name of one of the pool's adapters. For a temporary server, NAME=PATH.",
}
_OPTION = re.compile(r"(.*),(weight|preset)=([^,]*)", re.DOTALL)


def with_request_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the request flags. It receives those that were given as the dict `fields`.

    If the command has a parameter with a field's name, such as the engine's `model`, that
    parameter receives the flag's value too.
    """
    flags = {each.name: each for each in _parameters()}
    own = inspect.signature(command, eval_str=True).parameters
    kept = [each for name, each in own.items() if name not in ("fields", *flags)]

    def run(**values: Any) -> None:
        name, _, path = (values["lora"] or "").partition("=")
        loaded = [values["lora"]] if path and "lora" in own else None
        if loaded:  # The command starts a server, which gets the path. The request gets the name.
            values["lora"] = name
        with reporting(values.get("as_json", False)):
            fields = _fields({name: values.pop(name) for name in flags})
        shared = {name: fields.get(name, own[name].default) for name in own.keys() & flags}
        if "lora" in own:
            shared["lora"] = loaded
        command(fields=fields, **shared, **values)

    return with_parameters(run, command, [*flags.values(), *kept])


def as_flags(fields: dict[str, Any]) -> str:
    """The flags that give these fields, ready for a shell. A long negative prompt is not shown."""
    words = []
    for name, value in fields.items():
        flag = f"--{name.replace('_', '-')}"
        text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)
        if name == "use_system_prompt" and not value:
            words.append("--no-system-prompt")
        elif name in _ON_WITH_CONTROLS and not value:
            words.append(f"--no-{flag[2:]}")
        elif isinstance(value, bool):
            words += [flag] if value and name not in _NOT_FLAGS else []
        elif name == "negative_prompt" and (len(text) > 200 or not text.isprintable()):
            words += ["--negative-prompt-file", "FILE"]
        elif name == "vary":
            words += [word for each in value.items() for word in (flag, _as_vary(*each))]
        elif name == "metadata_columns":
            words += [word for column in value for word in ("--metadata-column", column)]
        elif name == "lora":
            words += [flag, value["name"], "--lora-scale", str(value.get("scale", 1))]
        elif name == "action":
            words += [flag, "FILE"]
        elif name == "controls":
            words += [word for each in as_flag_values(value) for word in ("--control", each)]
        elif name == "state":
            words += [flag, json.dumps(value)]
        elif name.endswith("guidance_interval"):
            words += [flag, *map(str, value)]
        elif isinstance(value, list):
            words += [word for item in value for word in (flag, str(item))]
        else:
            words += [flag, text]
    return shlex.join(words)


def parse_vary(flags: list[str]) -> dict[str, list[str]]:
    """The values of each `NAME=A,B`. As in CSV, a value with a comma stands in double quotes."""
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


def _as_vary(name: str, values: list[str]) -> str:
    csv.writer(line := io.StringIO(), lineterminator="").writerow(values)
    return f"{name}={line.getvalue()}"


def text_or_file(name: str, text: str | None, path: Path | None) -> str | None:
    """A prompt that may be given on the command line or as `--NAME-file`."""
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
    for name, field in JobRequest.model_fields.items():
        if name not in _NOT_FLAGS:
            yield _flag(
                name,
                list[str] if name == "speedup" else _flag_type(field.annotation),
                _HELP.get(name, " ".join((field.description or "").split())),
            )
        if name == "negative_prompt":
            yield _flag("negative_prompt_file", Path, "Read the negative prompt from this file.")
        if name == "controls":
            yield _flag(
                "control",
                list[str],
                "A video to follow, as KIND=FILE, or edge or blur to derive one from --input. It "
                "may go on with ,weight=W and ,preset=P. Repeat it for several.",
            )
        if name == "lora":
            yield _flag("lora_scale", float, "How strongly to apply the adapter. Default: 1.")
        if name == "use_system_prompt":
            yield _flag("no_system_prompt", bool, "Use no system prompt, even with an input video.")


def _flag(name: str, kind: Any, text: str) -> inspect.Parameter:
    """A flag that is None if left out. Naming it stops Typer from adding `--no-NAME` too."""
    flag = f"--{name.replace('_', '-')}"
    if name in _ON_WITH_CONTROLS:
        flag += f"/--no-{flag[2:]}"
    option = typer.Option(flag, help=text.replace("`", ""))
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, keyword, default=None, annotation=Annotated[kind | None, option])


def _fields(flags: dict[str, Any]) -> dict[str, Any]:
    flags["negative_prompt"] = text_or_file(
        "negative-prompt", flags["negative_prompt"], flags.pop("negative_prompt_file")
    )
    if flags.pop("no_system_prompt"):
        flags["use_system_prompt"] = False
    flags["lora"] = _lora(flags["lora"], flags.pop("lora_scale"))
    flags["speedup"] = _speedup(flags["speedup"]) if flags["speedup"] else None
    controls = flags.pop("control")
    fields = {name: value for name, value in flags.items() if value is not None}
    for name in fields.keys() & {"metadata", "controls", "state"}:
        try:
            fields[name] = load_json(fields[name])
        except InvalidRequest as error:
            raise InvalidRequest(f"--{name} takes JSON. {error}") from None
    if controls:
        if "controls" in fields:
            raise InvalidRequest("Give --control or --controls, not both")
        fields["controls"] = from_flags(controls)
    return fields


def _speedup(flags: list[str]) -> str:
    """Repeated flags combine, but `none` cancels those before it."""
    names: list[str] = []
    for flag in flags:
        names = [] if flag == "none" else [*names, *flag.split(",")]
    return ",".join(dict.fromkeys(names)) if names else "none"


def _lora(name: str | None, scale: float | None) -> dict[str, Any] | None:
    if name is None and scale is not None:
        raise InvalidRequest("--lora-scale needs --lora, which names the adapter")
    if name and "=" in name:
        raise InvalidRequest("--lora takes only a name here; give NAME=PATH to the pool's workers")
    return None if name is None else {"name": name} | ({} if scale is None else {"scale": scale})


def _flag_type(annotation: Any) -> Any:
    """The plain type inside a field's annotation. The request checks limits and choices itself."""
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is tuple:
        return list[int] if inner[-1] is ... else tuple[float, float]
    if origin in (Literal, dict, list) or annotation in (ActionStats, Lora):
        return str
    return _flag_type(inner[0]) if inner else annotation


def from_flags(flags: list[str]) -> dict[str, Any]:
    """Each is `KIND` or `KIND=FILE`, and may go on with `,weight=W` and `,preset=P`."""
    controls: dict[str, Any] = {}
    for flag in flags:
        rest, control = flag, {}
        while option := _OPTION.fullmatch(rest):
            rest, control[option[2]] = option[1], option[3]
        hint, _, file = rest.partition("=")
        if hint not in HINTS or hint in controls:
            raise InvalidRequest(
                f"--control: {brief(flag)} is not like edge, or depth=FILE,weight=2; give each of "
                f"{', '.join(HINTS)} at most once"
            )
        controls[hint] = ({"input": file} if file else {}) | control
    return controls


def as_flag_values(controls: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """The inverse of `from_flags`."""
    return [
        hint
        + (f"={control['input']}" if control.get("input") else "")
        + "".join(
            f",{key}={control[key]}" for key in ("weight", "preset") if control.get(key) is not None
        )
        for hint, control in controls.items()
    ]
