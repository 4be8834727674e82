"""The metadata of a safetensors file in memory. The library reads it only from a path."""

import json


def read_metadata(content: bytes) -> dict[str, str]:
    """`content` must be a valid safetensors file, which starts with a 64-bit length and a JSON header."""
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return header.get("__metadata__") or {}
