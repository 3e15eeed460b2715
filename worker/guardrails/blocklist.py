"""Repairs how NVIDIA's blocklist reads its own matches, and says which words it blocked.

The blocklist censors a prompt, and then restores whitelisted words by their position. But it also
joins neighbouring words before matching, so one `****` can stand for several words. The positions
are then wrong, and the package restores the wrong word or raises `IndexError`.
"""

import re
import string
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any

from ...spec.jsontext import brief

_CENSOR = "*"
# These ordinary phrases are listed words once they are joined. Version 0.4 exempts the same ones.
_HARMLESS_PAIRS = re.compile(r"\b(cans?(?=\s+on\b)|desks?(?=\s+in\b)|for(?=\s+d\b))", re.I)
_SPACER = "zqz"


def censor_prompt(blocklist: Any, prompt: str) -> tuple[bool, str]:
    """Return whether the prompt is blocked, and why. This replaces `Blocklist.censor_prompt`."""

    def is_allowed(word: str) -> bool:
        return word.strip(string.punctuation).lower() in blocklist.whitelist_words

    # A word between the two keeps them from being joined, and each is still checked.
    prompt = _HARMLESS_PAIRS.sub(rf"\1 {_SPACER}", prompt)
    censored = blocklist.profanity.censor(prompt, _CENSOR)
    if _CENSOR not in censored:
        return False, ""
    for words in _censored_phrases(prompt.split(), censored.split()):
        phrase = " ".join(words)
        if _CENSOR in phrase:
            return True, f"The blocklist takes the * in {brief(phrase)} for a censored word"
        if not is_allowed(words[0]):
            joined = " as a phrase or joined into one word" if len(words) > 1 else ""
            return True, f"{brief(phrase)} matches the blocklist{joined}"
    # Whitelisted words explain every match, so the prompt must be clean without them. This keeps
    # a wrong alignment from letting a listed word through.
    rest = " ".join("a" if is_allowed(word) else word for word in prompt.split())
    return _CENSOR in blocklist.profanity.censor(rest, _CENSOR), "The prompt matches the blocklist"


def explain(message: str) -> str:
    """Return the package's reason for a block, without any copy of the prompt in it."""
    if listed := re.fullmatch(r"BLOCKLIST: Prompt .* Match Word: (.*)", message, re.DOTALL):
        return f"The prompt has the listed {brief(listed[1])}, or something close to it"
    return re.sub(r"^[A-Z0-9]+: ", "", message)


def _censored_phrases(words: list[str], censored: list[str]) -> Iterator[list[str]]:
    """Yield the words that each censored word stands for. If that is unclear, each counts alone."""
    matcher = SequenceMatcher(None, words, censored, autojunk=False)
    for change, start, end, first, last in matcher.get_opcodes():
        if change == "equal":
            yield from ([word] for word in words[start:end] if _CENSOR in word)
        elif any(_CENSOR in word for word in censored[first:last]):
            phrase = words[start:end] or words
            if last - first == 1:
                yield phrase
            else:
                yield from ([word] for word in phrase)
