"""What the miniature learns: one coloured shape that moves over a plain background."""

from itertools import product

SIZE, FRAMES, FPS = 128, 25, 16
DOMAIN = "pusht"
"""The domain of the miniature's actions, which move the shape right and down."""
PIXELS_AN_ACTION = 4
"""How far an action with a value of 1 moves the shape."""

COLOURS = {
    "red": (232, 48, 48),
    "green": (40, 208, 72),
    "blue": (48, 96, 248),
    "yellow": (252, 220, 24),
}
SHAPES = ("ball", "square")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
# Each background's colours at the top and at the bottom. None is for a prompt that names none.
BACKGROUNDS = {
    None: ((44, 48, 62), (24, 26, 34)),
    "sand": ((214, 192, 160), (186, 158, 122)),
    "grass": ((52, 88, 52), (28, 58, 34)),
    "snow": ((244, 247, 252), (208, 218, 234)),
}
WORDS = (*COLOURS, *SHAPES, *DIRECTIONS, *filter(None, BACKGROUNDS))

# Training never draws these, so the check can tell generalising from memorising.
HELD_OUT = (
    ("red", "square", "down"),
    ("green", "ball", "right"),
    ("blue", "ball", "up"),
    ("yellow", "square", "left"),
)
SEEN = tuple(scene for scene in product(COLOURS, SHAPES, DIRECTIONS) if scene not in HELD_OUT)


def prompt(colour: str, shape: str, direction: str, background: str | None) -> str:
    return f"a {colour} {shape} moves {direction}" + (f" on {background}" if background else "")
