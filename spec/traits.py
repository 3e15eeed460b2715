"""What is true of a request field, beyond its type.

A field carries its traits in its annotation, and `request.fields_with` lists those that have one.
"""

from enum import Enum, auto


class Trait(Enum):
    NEEDS_ACTION_MODE = auto()
    """The field is refused without `action_mode`."""
    NEEDS_CONTROLS = auto()
    """The field is refused without `controls`."""
    CAUSAL_ONLY = auto()
    """The field is refused unless the model is causal."""
    IGNORED_WITH_ACTIONS = auto()
    """The field has no effect beside `action_mode`, and the job warns of that."""
    ON_IN_SOME_MODES = auto()
    """The switch is on by default in some modes, so a flag can also turn it off."""
    CONTENT = auto()
    """The field decides neither whether a model can run the request, nor much of its cost."""
    BATCH_WIDE = auto()
    """A batch decides the field for all of its rows."""
    DELIVERY = auto()
    """The field says where and when a job runs or how it is reported, and not what it makes."""
    SHOWN_TO_UPSAMPLER = auto()
    """The language model's prompt depends on the field, so a change asks it again."""
    SAMPLING = auto()
    """The recipe holds the resolved value under the same name, and remaking asks for that."""
    EDITS_PROMPT = auto()
    """The switch changes the prompt's text, so it must not be applied to a final text again."""
    SINGLE_JOB_ONLY = auto()
    """A batch has no use for the field, so a table's column of that name is metadata."""
    READ_FROM_FILE = auto()
    """A client takes the path of a file in place of the value, and reads the value from there."""
    NO_REQUEST_FLAG = auto()
    """The field gets no flag of its name, since each command has its own way to set it."""
