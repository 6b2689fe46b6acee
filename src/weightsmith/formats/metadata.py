"""Reading the values of trainers' metadata, in which everything is a string."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from weightsmith.core import limits

_ABSENT = ("", "None", "null")
"""kohya writes Python's None as text."""


def text_of(metadata: Mapping[str, str], key: str) -> str | None:
    value = metadata.get(key, "").strip()
    return None if value in _ABSENT else value


def opened(text: str | None) -> Any:
    """The structure in a value that holds JSON. Anything else, malformed JSON included, stays as it is."""
    if text is None or not text.lstrip().startswith(("{", "[")):
        return text
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return value if _is_shallow(value) else text


def _is_shallow(value: Any) -> bool:
    level = [value]
    for _ in range(limits.NESTING):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return True
    return False
