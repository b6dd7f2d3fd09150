"""Deterministic content hashes and random seeds."""

import hashlib
import json


def compute_hash(*values: object) -> str:
    """Return a 32-character hexadecimal hash of JSON-serializable values, which is the same on every machine."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def derive_seed(*values: object) -> int:
    """Return an independent 60-bit seed for one purpose, as in ``derive_seed(seed, "dropout", step)``."""
    return int(compute_hash(*values)[:15], 16)
