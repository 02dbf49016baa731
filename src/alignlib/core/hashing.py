"""A short hash that is the same in every process and every release, unlike Python's own."""

import hashlib


def hash_of(value: object) -> int:
    """An unsigned 64-bit hash of a text, a number or nested lists of them.

    Token caches, stored responses and reference files hold these hashes, so the function must never change.
    It hashes the value's `repr`, so a tuple and a list of the same items differ.
    """
    return int.from_bytes(hashlib.blake2b(ascii(value).encode(), digest_size=8).digest())
