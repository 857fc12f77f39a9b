"""From a conversation in OpenAI's, TRL's or ShareGPT's layout to the messages that chat templates take.

They are kept as JSON, since an Arrow column would give every tool call the arguments of all the others.
"""

import json
from ast import literal_eval
from contextlib import suppress
from typing import Any

from .values import as_optional, as_text

ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "function_call", "tool_call"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
}
CONTENT_FIELDS = ("content", "value", "text", "parts", "refusal")
CALL_FIELDS = ("tool_calls", "function_call")
WRAPPER_FIELDS = ("id", "type", "index", "function")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
WEIGHT_FIELDS = ("weight", "train", "training", "loss")
WEIGHTS = {"0": 0, "1": 1, "false": 0, "true": 1}  # As text.


def from_json(value: Any) -> Any:
    """A table's cell holds JSON as text, and so do many files' tool calls."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        with suppress(ValueError, SyntaxError, TypeError):  # pandas writes lists to CSV in Python's notation.
            if isinstance(parsed := literal_eval(value), list | dict):
                return parsed
        raise ValueError(f"{value!r:.60} is not JSON ({error.msg}, character {error.pos + 1})") from None


def as_list(value: Any) -> list[Any]:
    value = from_json(value.strip() or None if isinstance(value, str) else value)
    is_absent = value is None or (isinstance(value, float) and not as_optional(value))  # pandas writes NaN.
    return value if isinstance(value, list) else [] if is_absent else [value]


def take_field(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Remove and return the first of these fields. Any other stays, and is later named if it goes unused."""
    present = [name for name in names if name in fields]
    filled = [name for name in present if fields[name] not in ("", [])]
    return fields.pop((filled or present)[0]) if present else None


def as_function(value: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A tool or a call of one, as OpenAI's wrapper and the function inside it. Many files leave the wrapper out."""
    value = from_json(value)
    function = from_json(value.get("function") or value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise ValueError(f"{value!r:.60} does not name a function")
    wrapper = {"type": "function"} | ({"id": value["id"]} if value.get("id") else {})
    return wrapper, {key: item for key, item in function.items() if key not in wrapper}


def as_tool_call(value: Any) -> dict[str, Any]:
    wrapper, function = as_function(value)
    arguments = from_json(take_field(function, ("arguments", "parameters", "args", "input")) or {})
    return wrapper | {"function": function | {"arguments": arguments}}


def split_content(content: Any) -> dict[str, Any]:
    """Content in parts becomes text. Of other parts, such as images, only the kinds are kept, to be named as unused."""
    texts: dict[str, list[str]] = {"content": [], "reasoning_content": [], "other_parts": []}
    unread: dict[str, Any] = {}
    for part in content if isinstance(content, list) else [content]:
        fields = {key: item for key, item in part.items() if item is not None} if isinstance(part, dict) else {}
        kind = fields.pop("type", "text" if not fields or "text" in fields else next(iter(fields)))
        if kind in REASONING_FIELDS:
            texts["reasoning_content"].append(as_text(take_field(fields, (kind, *CONTENT_FIELDS))))
        elif kind in TEXT_PARTS:
            texts["content"].append(as_text(take_field(fields, (kind, *CONTENT_FIELDS)) if fields else part))
        else:
            texts["other_parts"].append(str(kind))
            continue
        unread |= {f"content.{name}": item for name, item in fields.items()}
    return unread | {"content": ""} | {key: "\n".join(parts) for key, parts in texts.items() if parts}


def as_message(turn: dict[str, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in turn.items() if value is not None}
    speaker = str(take_field(fields, ("role", "from"))).strip().lower()
    role = next((role for role, names in ROLES.items() if speaker in names), None)
    if not role:
        raise ValueError(f"the role {speaker!r} is none of {', '.join(ROLES)}")
    content, calls = take_field(fields, CONTENT_FIELDS), as_list(take_field(fields, CALL_FIELDS))
    if speaker in ("function_call", "tool_call"):
        content, calls = None, calls + as_list(content)
    if content is None and not calls and fields.keys().isdisjoint(REASONING_FIELDS):
        raise ValueError(f"a message of the {role} has no content")
    parts = content if isinstance(content, list) else []
    is_parts = any(isinstance(part, dict) and part.get("type") in TEXT_PARTS for part in parts)
    if role == "tool" and isinstance(content, dict | list) and not is_parts:
        content = json.dumps(content, ensure_ascii=False, default=str)
    message = {"role": role} | split_content("" if content is None else content)
    if calls:
        message["tool_calls"] = list(map(as_tool_call, calls))
        wrappers = [call for call in calls if isinstance(call, dict) and call.get("function")]
        unread = {name: item for call in wrappers for name, item in call.items() if item and name not in WRAPPER_FIELDS}
        message |= {f"tool_calls.{name}": item for name, item in unread.items()}
    if "reasoning_content" not in message and (reasoning := take_field(fields, REASONING_FIELDS)):
        message["reasoning_content"] = split_content(reasoning)["content"]
    weight = take_field(fields, WEIGHT_FIELDS)
    if (weight := WEIGHTS.get(str(weight).lower(), weight)) not in (None, 0, 1):
        raise ValueError(f"a message has the weight {weight!r}, which is neither 0 (not trained) nor 1 (trained)")
    return fields | message | ({"weight": 0} if weight == 0 else {})


def as_turns(value: Any) -> list[Any]:
    """Older versions of `datasets` turn a list of messages into one object with a list for each field."""
    if isinstance(value, dict) and value and all(isinstance(field, list) for field in value.values()):
        return [dict(zip(value, fields, strict=True)) for fields in zip(*value.values(), strict=True)]
    return as_list(value)


def as_chat(value: Any) -> str:
    if not (turns := as_turns(value)):
        raise ValueError("there are no messages")
    if not all(isinstance(turn, dict) for turn in turns):
        raise ValueError(f"{value!r:.60} is not a list of messages")
    return json.dumps(list(map(as_message, turns)), ensure_ascii=False, default=str)


def as_user_turn(value: Any) -> str:
    return as_chat([{"role": "user", "content": as_optional(value)}])


def as_assistant_turn(value: Any) -> str:
    return as_chat([{"role": "assistant", "content": as_optional(value)}])


def as_history(value: Any) -> str:
    """Earlier turns: messages, or Alpaca's pairs of a question and its answer."""
    turns = []
    for item in as_list(value):
        if isinstance(item, list) and len(item) == 2:
            turns += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        else:
            turns.append(item)
    return as_chat(turns) if turns else "[]"


def as_tools(value: Any) -> str:
    tools = [wrapper | {"function": function} for wrapper, function in map(as_function, as_list(value))]
    return json.dumps(tools, ensure_ascii=False, default=str)
