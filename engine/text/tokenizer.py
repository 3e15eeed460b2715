"""From a prompt to the token ids that the text tower reads."""

import re
import zlib
from pathlib import Path
from typing import Any, Protocol

from ...spec.errors import CannotServe


class Tokenizer(Protocol):
    closing: tuple[int, int]
    """The end-of-text and start-of-vision tokens. They follow every prompt, even a cut one."""

    def encode(self, text: str, system_prompt: str | None) -> list[int]: ...


def open_tokenizer(folder: Path | None, vocabulary: int) -> Tokenizer:
    """Open the checkpoint's tokenizer, or a stand-in if the weights are random."""
    return HashTokenizer(vocabulary) if folder is None else ChatTokenizer(folder / "text_tokenizer")


class ChatTokenizer:
    """The checkpoint's own tokenizer and chat template."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        if not folder.is_dir():
            raise CannotServe(f"{folder} is missing: the checkpoint has no tokenizer")
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, local_files_only=True)
            vision_start = self._tokenizer.get_vocab()["<|vision_start|>"]
            self.closing = (int(self._tokenizer.eos_token_id), vision_start)
            self.encode("", None)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise CannotServe(f"{folder} is not a Cosmos 3 tokenizer: {error!r}") from None

    def encode(self, text: str, system_prompt: str | None) -> list[int]:
        system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        encoded = self._tokenizer.apply_chat_template(
            [*system, {"role": "user", "content": text}],
            add_generation_prompt=True,
            add_vision_id=False,
            return_dict=True,
        )
        return list(encoded["input_ids"])


class HashTokenizer:
    """A stand-in for random weights. One token for each word or mark is close to a real count."""

    closing = (0, 1)

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary

    def encode(self, text: str, system_prompt: str | None) -> list[int]:
        words = re.findall(r"\w+|[^\w\s]+", f"{system_prompt or ''} user : {text} assistant :")
        return [zlib.crc32(word.encode()) % self._vocabulary for word in words]
