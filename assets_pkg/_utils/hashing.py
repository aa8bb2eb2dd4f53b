"""The hash function behind data versions, content hashes and cache keys."""

import json

import xxhash


def compute_digest(*values: object) -> str:
    """Return 16 hexadecimal digits that depend only on `values`, which must be JSON-serializable."""
    return xxhash.xxh3_64_hexdigest(json.dumps(values).encode())
