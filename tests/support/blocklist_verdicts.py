"""Prints the package's verdicts on generated prompts, without our indexes and with them.

It is a program, since the package needs the stand-ins of `guardrail_models` on its path.
"""

import json
import random

from cosmos_guardrail.cosmos_guardrail import Blocklist

from reelq.worker.guardrails.word_index import index_words

draw = random.Random(0)


def word(least=2):
    return "".join(draw.choices("aeiolstuvbk", k=draw.randint(least, 8)))


def misspelt(text):
    at = draw.randrange(len(text) + 1)
    return text[:at] + draw.choice(["", *"aks@10$7 .-X"]) + text[at + draw.randint(0, 1) :]


def prompt(listed):
    entry = draw.choice(listed)
    for _ in range(draw.randint(0, 2)):
        entry = misspelt(entry)
    return draw.choice([" ", "  ", ", "]).join(draw.sample([word(5), word(5), entry, "today"], 4))


blocklist = Blocklist()
censored, exact = ([" ".join(word(3) for _ in range(1 + n % 3)) for n in range(20)] for _ in "ab")
blocklist.profanity.load_censor_words(censored)
blocklist.exact_match_words = exact
prompts = [prompt(censored + exact) for _ in range(1500)]
plain = [*map(blocklist.is_safe, prompts)]
index_words(blocklist)
print(json.dumps([plain, [*map(blocklist.is_safe, prompts)]]))
