"""Makes NVIDIA's blocklist quick, without changing a verdict.

The package compares every word of a prompt with every listed word, which takes many seconds. These
indexes rule out the pairs that cannot match, and the package's own code judges the rest.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from itertools import pairwise
from typing import Any


def index_words(blocklist: Any) -> None:
    """Add the indexes to a `Blocklist` of the package, in place."""
    profanity = blocklist.profanity
    profanity.CENSOR_WORDSET = _Spellings(profanity.CENSOR_WORDSET, profanity.CHARS_MAPPING)
    blocklist.check_against_whole_word_blocklist = partial(_check_whole_words, type(blocklist))


class _Spellings(list[Any]):
    """Listed words, each of which equals its other spellings, as `rob0t` is one of `robot`."""

    def __init__(self, words: list[Any], substitutes: dict[str, tuple[str, ...]]) -> None:
        super().__init__(words)
        # Each substitute is one character, so all spellings look alike once those are masked.
        varying = {char for letter, others in substitutes.items() for char in (letter, *others)}
        self._mask = str.maketrans(dict.fromkeys(varying, "*"))
        self._by_mask: dict[str, list[Any]] = defaultdict(list)
        for word in words:
            self._by_mask[str(word).translate(self._mask)].append(word)

    def __contains__(self, text: object) -> bool:
        return text in self._by_mask.get(str(text).translate(self._mask), ())


def _check_whole_words(
    package: Any, prompt: str, listed: list[str], least_length: int, tolerance: float
) -> tuple[bool, str]:
    """Give the package's verdict, after leaving out the listed entries that cannot match."""
    text = _normalized(prompt)
    words = text.split()

    @cache
    def phrases(count: int) -> dict[int, set[str]]:
        """Return the prompt's phrases of that many words, by their length."""
        by_length = defaultdict(set)
        for start in range(len(words) - count + 1):
            phrase = " ".join(words[start : start + count])
            by_length[len(phrase)].add(phrase)
        return by_length

    def near(entry: str) -> Iterator[str]:
        """Yield the phrases that may be similar enough to the entry.

        The package's threshold allows at most `edits` characters to be added or dropped. So of
        `edits + 1` pieces of the entry, at least one is whole in such a phrase.
        """
        size, by_length = len(entry), phrases(len(entry.split()))
        edits = int(2 * tolerance * size / (size - tolerance))
        cuts = [size * number // (edits + 1) for number in range(edits + 2)]
        for start, end in pairwise(cuts):
            piece = entry[start:end]
            if piece not in text:
                continue
            for length in range(size - edits, size + edits + 1):
                yield from (phrase for phrase in by_length.get(length, ()) if piece in phrase)

    def matches(entry: str) -> bool:
        if entry in text and re.search(rf"\b{re.escape(entry)}\b", text):
            return True
        return len(entry) >= least_length and any(
            package.check_partial_match(phrase, entry, tolerance)[0] for phrase in near(entry)
        )

    found = [entry for entry in listed if matches(_normalized(entry))]
    verdict: tuple[bool, str] = package.check_against_whole_word_blocklist(
        prompt, found, least_length, tolerance
    )
    return verdict


def _normalized(text: str) -> str:
    return re.sub(r"\s+", " ", text).strip().lower()
