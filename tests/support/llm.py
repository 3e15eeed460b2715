"""Answers for a `Receiver` that stands in for an OpenAI-compatible endpoint."""

import json
import math

from .receiver import reply


def completion(content, finish_reason="stop"):
    """A chat completion. Anything but text is sent as JSON."""
    text = content if isinstance(content, str) else json.dumps(content)
    return choice({"role": "assistant", "content": text}, finish_reason)


def with_odds(text, *tokens):
    """A chat completion whose `tokens` each have a text, and the probabilities of the likeliest."""
    content = []
    for token, odds in tokens:
        top = [{"token": other, "logprob": math.log(p)} for other, p in odds.items()]
        content.append(
            {"token": token, "logprob": math.log(odds.get(token, 1)), "top_logprobs": top}
        )
    return choice({"role": "assistant", "content": text}, logprobs={"content": content})


def choice(message, finish_reason="stop", **more):
    only = {"message": message, "finish_reason": finish_reason, **more}
    return reply(body=json.dumps({"model": "stand-in", "choices": [only]}).encode())
