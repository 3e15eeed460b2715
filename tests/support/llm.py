"""Answers for a `Receiver` that stands in for an OpenAI-compatible endpoint."""

import json

from .receiver import reply


def completion(content, finish_reason="stop"):
    """A chat completion. Anything but text is sent as JSON."""
    text = content if isinstance(content, str) else json.dumps(content)
    return choice({"role": "assistant", "content": text}, finish_reason)


def choice(message, finish_reason="stop"):
    only = {"message": message, "finish_reason": finish_reason}
    return reply(body=json.dumps({"model": "stand-in", "choices": [only]}).encode())
