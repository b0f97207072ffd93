"""The one reader of messages, which generating, serving and training share.

It takes a message as OpenAI, transformers or ShareGPT writes it, and gives plain data in one form:

    role               "system", "user", "assistant" or "tool"
    content            always text, which may be empty
    reasoning_content  text, if the message has any
    tool_calls         [{"type": "function", "function": {"name": ..., "arguments": {...}}}], if it has any
    weight             a number, if it has one; 0 marks a reply that is not to be learned

Other fields, such as `name` and `tool_call_id`, are kept for the template. Reading a message twice changes nothing.
"""

import json
from collections.abc import Mapping
from typing import Any

from litcache.errors import LitCacheError
from litcache.files import parse_json, plain_data
from litcache.files.records import is_missing
from litcache.text.parts import ToolCall

Message = Mapping[str, Any]

USUAL_ROLES = ("system", "user", "assistant", "tool")
SYSTEM_ROLES = ("system", "developer")  # the second stays only for a template that names it
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

# The tags around reasoning that stands in a reply's own text.
THINK = "<think>"
END_THINK = "</think>"
THINKING_TAGS = (THINK, END_THINK)

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_FIELDS = ("role", "from", "content", "value", "tool_calls", "function_call", "refusal", "weight", *REASONING_FIELDS)
_REASONING_PARTS = ("thinking", "reasoning")
_PART_TYPES = ("text", "input_text", "output_text", "image", "image_url", "audio", "input_audio", "video")


def is_conversation(items: Any) -> bool:
    """Whether this is a list of which every item names a speaker."""
    if not isinstance(items, list | tuple) or not items:
        return False
    return all(isinstance(item, Mapping) and _has_speaker(item) for item in items)


def read_messages(items: Any, place: str = "", *, template: str | None = None) -> list[dict[str, Any]]:
    """Each message of a conversation in the common form. Errors begin with `place`, where it was found.

    An unknown role is refused, as are arguments that are not JSON. If the caller gives the chat `template`, both are
    left for it to judge, and a role that it names is not translated.
    """
    if not isinstance(items, list | tuple) or not items:
        raise LitCacheError(f"{place or 'A conversation'}: it must be a list of messages. Repair it.")
    label = f"{place}, message" if place else "Message"
    return [_read_message(item, f"{label} {number}", template) for number, item in enumerate(items, start=1)]


def _has_speaker(item: Message) -> bool:
    return any(str(name).strip().lower() in ("role", "from") for name in item)


def _read_message(given: Any, place: str, template: str | None) -> dict[str, Any]:
    fields = _read_fields(given, place)
    speaker = _take(fields, "role", "from")
    if not isinstance(speaker, str):
        raise _incomplete(place)
    speaker = speaker.strip().lower()
    role = _read_role(speaker, place, template)

    content = _take(fields, "content", "value", "refusal")
    calls = _take(fields, "tool_calls", "function_call")
    if speaker == "function_call" and not calls:  # ShareGPT has the call where the text would be
        calls, content = content, ""
    if content is None and role != "assistant" and not calls:
        raise _incomplete(place)
    text, reasoning_in_parts = _read_content(content, role, place)

    message: dict[str, Any] = {"role": role, "content": text}
    reasonings = [*(fields.pop(name, None) or "" for name in REASONING_FIELDS), reasoning_in_parts]
    if not all(isinstance(reasoning, str) for reasoning in reasonings):
        raise LitCacheError(f"{place} has reasoning that is not text. Repair it.")
    if different := dict.fromkeys(filter(None, reasonings)):  # clients often give the same in several places
        message["reasoning_content"] = "\n\n".join(different)
    tool_calls = _read_calls(calls, place, strict=template is None) if calls else []
    if tool_calls:
        message["tool_calls"] = tool_calls
    if "weight" in fields:
        fields["weight"] = _read_weight(fields["weight"], place)
    return message | fields


def _incomplete(place: str) -> LitCacheError:
    return LitCacheError(f"{place} needs a role and content, as in {{'role': 'user', 'content': 'Hi'}}.")


def _read_fields(given: Any, place: str) -> dict[str, Any]:
    """A copy of a message without its blank fields, and with the names that we know in lower case."""
    if not isinstance(given, Mapping):
        raise _incomplete(place)
    fields = {}
    for key, item in given.items():
        name = str(key)
        if isinstance(item, list):
            item = [vars(each) if isinstance(each, ToolCall) else each for each in item]
        value = item if type(item) is str else plain_data(item, place)  # text may be long, and needs no copy
        usual = name.strip().lower()
        if not is_missing(value):
            fields[usual if usual in _FIELDS else name] = value
    return fields


def _take(fields: dict[str, Any], *names: str) -> Any:
    """Removes these fields, which are synonyms. Returns the first value that is not empty, or else the first."""
    values = [fields.pop(name) for name in names if name in fields]
    return next(filter(None, values), values[0] if values else None)


def _read_role(speaker: str, place: str, template: str | None) -> str:
    """The usual role for a speaker such as "human". One that the template names in quotes keeps its own name."""
    if template is None:
        if speaker not in _ROLES:
            raise LitCacheError(f"{place}: the role {speaker[:40]!r} is unknown. Use system, user, assistant or tool.")
        return _ROLES[speaker]
    role = _ROLES.get(speaker, speaker)
    if role != speaker and (f"'{speaker}'" in template or f'"{speaker}"' in template):
        return speaker
    return role


def _read_content(content: Any, role: str, place: str) -> tuple[str, str]:
    """Returns a message's text, and any reasoning that is among its parts."""
    if content is None or isinstance(content, str):
        return content or "", ""
    if isinstance(content, int | float) or (role == "tool" and not _are_parts(content)):
        return json.dumps(content, ensure_ascii=False), ""
    if not isinstance(content, list):
        raise _not_text(place)
    parts = [_read_part(part, place) for part in content]
    return "".join(text for text, _ in parts), "".join(reasoning for _, reasoning in parts)


def _read_part(part: Any, place: str) -> tuple[str, str]:
    """Returns a part's text and its reasoning, one of which is empty."""
    if isinstance(part, dict):
        kind = part.get("type")
        for name in ("text", *_REASONING_PARTS, "refusal"):
            if isinstance(part.get(name), str) and name in ("text", kind):
                return ("", part[name]) if kind in _REASONING_PARTS else (part[name], "")
    raise _not_text(place)


def _not_text(place: str) -> LitCacheError:
    return LitCacheError(f"{place} has a part that is not text. Only text is supported.")


def _are_parts(result: Any) -> bool:
    """Whether a tool's result is the parts of a message, rather than data of its own."""
    return isinstance(result, list) and bool(result) and all(map(_is_part, result))


def _is_part(item: Any) -> bool:
    return isinstance(item, dict) and (item.get("type") in _PART_TYPES or item.keys() == {"text"})


def _read_calls(calls: Any, place: str, *, strict: bool) -> list[dict[str, Any]]:
    if isinstance(calls, str):
        calls = parse_json(calls, f"{place}, field 'tool_calls',")
    listed = calls if isinstance(calls, list) else [calls]
    numbered = enumerate(listed, start=1)
    return [_read_call(call, f"{place}, tool call {number}", strict=strict) for number, call in numbered]


def _read_call(call: Any, place: str, *, strict: bool) -> dict[str, Any]:
    """One tool call in the common form. Unless it is `strict`, arguments that are not JSON stay as text."""
    if isinstance(call, dict) and not isinstance(call.get("function"), dict):  # the function alone
        outer = {name: call.pop(name) for name in ("id", "type") if name in call}
        call = outer | {"function": call}
    if not isinstance(call, dict) or not isinstance(call["function"].get("name"), str):
        raise LitCacheError(f"{place} needs a function with a name and arguments. Repair it.")
    function = call["function"]
    arguments = _take(function, "arguments", "parameters") or {}
    try:
        while isinstance(arguments, str):  # some files have encoded them twice
            arguments = parse_json(arguments.strip() or "{}", f"{place}, field 'arguments',")
    except LitCacheError:
        if strict:
            raise
    present = {name: value for name, value in call.items() if value is not None}
    return {"type": "function"} | present | {"function": function | {"arguments": arguments}}


def _read_weight(weight: Any, place: str) -> float:
    try:
        number = float(weight)
    except (TypeError, ValueError, OverflowError):
        raise LitCacheError(f"{place} has the weight {weight!r:.40}, which is not a number. Give 0 or 1.") from None
    return int(number) if number.is_integer() else number
