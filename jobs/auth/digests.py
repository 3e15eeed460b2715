"""How the secret of a key or a token is stored."""

import hashlib


def digest_of(secret: str) -> str:
    # A secret is 192 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(secret.encode("ascii", "backslashreplace")).hexdigest()
