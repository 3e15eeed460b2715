"""Turns a model's reply to a yes-or-no question into a score."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..llm import AnswerToken, MalformedAnswer, Reply, last_object
from ..spec.jsontext import brief
from ..spec.review import MAX_NOTE_CHARACTERS

_FIRST_WORD = re.compile(r"(?:[^\w{]|_)*(?:answer[\W_]+)?(yes|no)(?![^\W_])", re.I)


class Rating(NamedTuple):
    """What the model says of one clip."""

    score: float
    answer: str


def read_rating(reply: Reply) -> Rating:
    """Score a reply by the probability of yes, or else by its first word.

    A JSON object with a `score` counts too, as a scoring program gives it.
    """
    if first := _FIRST_WORD.match(reply.text):
        word = first[1].lower()
        score = _probability_of_yes(reply.tokens, word)
        if score is None:
            score = 1.0 if word == "yes" else 0.0
        return Rating(score, _storable(reply.text))
    if reply.is_cut_off or "{" not in reply.text:
        raise MalformedAnswer(
            f"The answer starts with neither yes nor no: {brief(reply.text, 120)}. Ask a question "
            "that yes or no answers"
        )
    return _stated_rating(reply.text)


def _probability_of_yes(tokens: Sequence[AnswerToken], word: str) -> float | None:
    """Return the share of yes in yes and no, at the token that spells the reply's first word."""
    words = (token for token in tokens if _letters(token.text) not in ("", "answer"))
    first = next(words, None)
    if first is None or _letters(first.text) != word:
        return None
    yes, no = (
        sum(odds for text, odds in first.probabilities.items() if _letters(text) == answer)
        for answer in ("yes", "no")
    )
    if not yes + no > 0:  # This also catches a NaN.
        return None
    if len(first.probabilities) == 1:  # The endpoint names no other token.
        return yes if word == "yes" else 1 - no
    return yes / (yes + no)


def _stated_rating(text: str) -> Rating:
    found = last_object(text, ["answer", "score"])
    score = found.get("score")
    if isinstance(score, str) and re.fullmatch(r"[0-9]*\.?[0-9]+", score):
        score = float(score)
    if not isinstance(score, int | float) or not 0 <= score <= 1:
        raise MalformedAnswer(f"The answer's score is {brief(score)}, not a number from 0 to 1")
    return Rating(float(score), _storable(str(found.get("answer", ""))))


def _letters(token: str) -> str:
    """Return a token's letters, without spaces or the marks that tokenizers have for them."""
    return re.sub("[^A-Za-z]", "", token).lower()


def _storable(answer: str) -> str:
    """Return the answer without what a database refuses, such as half of a cut-off emoji."""
    return answer.replace("\0", "").encode(errors="replace").decode()[:MAX_NOTE_CHARACTERS]
