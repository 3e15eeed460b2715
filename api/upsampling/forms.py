"""The keys of Cosmos 3's structured prompts, in the order of training, and what goes under each."""

from typing import Any

# Without a limit, a small model may go on adding subjects or actions for ever.
_MOST_ITEMS = 8
_NO_PERSON = "empty unless it is a person"
_STILL_SUBJECT = {
    "description": "what it is",
    "appearance_details": "its colours, materials and wear",
    "relationship": "how it relates to the other subjects",
    "location": "where it is in the frame",
    "relative_size": "how much of the frame it fills",
    "orientation": "which way it faces",
    "pose": "its posture",
}
_PERSON = dict.fromkeys(
    ("clothing", "expression", "gender", "age", "skin_tone_and_texture", "facial_features"),
    _NO_PERSON,
) | {"number_of_subjects": 1, "number_of_arms": 0, "number_of_legs": 0}
_SCENE = {
    "background_setting": "the place, and all that is behind the subjects",
    "lighting": {
        "conditions": "the sources and the kind of light",
        "direction": "where it comes from",
        "shadows": "how the shadows look",
        "illumination_effect": "what it does to the scene",
    },
    "aesthetics": {
        "composition": "how the picture is arranged",
        "color_scheme": "the main colours",
        "mood_atmosphere": "the mood",
        "patterns": "any repeating shapes",
    },
}
_CAMERA = {
    "framing": "how wide the shot is",
    "camera_angle": "the camera's height and tilt",
    "depth_of_field": "deep or shallow",
    "focus": "what is sharp",
    "lens_focal_length": "such as 35mm",
}
_STYLE = {
    "style_medium": "such as live action",
    "artistic_style": "such as realistic",
    "context": "what the scene is about",
}


def _signs(place_key: str) -> list[dict[str, str]]:
    return [
        {
            "text": "words that can be read in the scene",
            "category": "such as scene_sign",
            "appearance": "their font and colour",
            place_key: "where they are",
            "context": "what they are for",
        }
    ]


VIDEO_FORM: dict[str, Any] = {
    "subjects": [
        _STILL_SUBJECT
        | {"action": "what it does", "state_changes": "how it is different at the end"}
        | _PERSON
    ],
    **_SCENE,
    "cinematography": {"camera_motion": "how the camera moves, or static", **_CAMERA},
    **_STYLE,
    "actions": [{"time": "such as 0:00-0:03", "description": "what happens then"}],
    "text_and_signage_elements": _signs("spatial_temporal"),
    "segments": [
        {
            "segment_index": 0,
            "time_range": "such as 0:00-0:03",
            "description": "what this part of the clip shows",
            "key_changes": "what changes in it",
            "camera": "what the camera does in it",
        }
    ],
    "transitions": ["each cut, if there is any"],
    "temporal_caption": "the whole clip from start to end, in one paragraph",
    "audio_description": "what can be heard",
}
IMAGE_FORM: dict[str, Any] = {
    "subjects": [_STILL_SUBJECT | _PERSON | {"number_of_hands": 0, "number_of_fingers": 0}],
    "subject_details": {"details": "anything else that matters about the subjects"},
    **_SCENE,
    "cinematography": _CAMERA,
    **_STYLE,
    "text_and_signage_elements": _signs("spatial"),
    "quadrant_scan": dict.fromkeys(
        ("top_left", "top_right", "bottom_left", "bottom_right", "absolute_center"), "what is there"
    ),
    "comprehensive_t2i_caption": "the whole image, in one paragraph",
}
CAPTIONS = "temporal_caption", "comprehensive_t2i_caption"
"""The keys that describe the whole clip by themselves."""


def schema_of(form: Any) -> dict[str, Any]:
    """Return the JSON Schema of the answers that have the form's keys."""
    if isinstance(form, dict):
        return {
            "type": "object",
            "properties": {key: schema_of(value) for key, value in form.items()},
            "required": list(form),
            "additionalProperties": False,
        }
    if isinstance(form, list):
        return {"type": "array", "items": schema_of(form[0]), "maxItems": _MOST_ITEMS}
    return {"type": "string" if isinstance(form, str) else "integer"}
