"""The one way by which a user's values enter a script: as literals."""

from typing import Any

WIDTH = 116


def literal(value: Any, indent: int = 0, used: int = 0) -> str:
    """Python source for plain data: on one line where it fits after `used` columns, or else one item to a line."""
    if isinstance(value, str):
        # ascii() escapes every control character, and look-alikes and direction marks too.
        body = "".join('\\"' if letter == '"' else ascii(letter)[1:-1] for letter in value)
        return f'"{body}"'
    if isinstance(value, dict):
        keys = [literal(key) + ": " for key in value]
        items = [
            key + literal(item, indent + 4, indent + 4 + len(key))
            for key, item in zip(keys, value.values(), strict=True)
        ]
        opening, closing = "{}"
    elif isinstance(value, list | tuple):
        items = [literal(item, indent + 4, indent + 4) for item in value]
        opening, closing = "[]"
    else:
        return repr(value)
    flat = opening + ", ".join(items) + closing
    if "\n" not in flat and used + len(flat) <= WIDTH:
        return flat
    return "\n".join([opening, *(f"{' ' * (indent + 4)}{item}," for item in items), " " * indent + closing])
