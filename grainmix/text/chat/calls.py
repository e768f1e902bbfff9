"""Tools, and the calls of them, in the one form that templates are given.

A call is `{"type": "function", "function": {"name": ..., "arguments": {...}}}`.
"""

import re
from collections.abc import Mapping
from typing import Any

from grainmix.errors import quote, shown
from grainmix.formats.records import BadRecord
from grainmix.text.fields import from_json

Call = dict[str, Any]

_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def tools_of(stored: Any) -> list[Any]:
    """The tools in a field that holds a list of them, one alone, or JSON text."""
    tools = from_json(stored, 'field "tools"') or []
    return list(map(_tool, tools if isinstance(tools, list) else [tools]))


def spelled_calls(value: str) -> tuple[str, list[Call]]:
    """ShareGPT's "function_call" turn is JSON, which may follow a thought or stand in tags."""
    if not value.lstrip().startswith(("{", "[")) and "</tool_call>" in value:
        calls = [call for text in _TAGGED_CALL.findall(value) for call in calls_of(text)]
        return _TAGGED_CALL.sub("", value).strip(), calls
    if value.lstrip().startswith("<think>"):
        thought, closing, value = value.partition("</think>")
        return thought + closing, calls_of(value)
    return "", calls_of(value)


def calls_of(stored: Any) -> list[Call]:
    calls = from_json(stored, "a tool call")
    return list(map(_call, calls if isinstance(calls, list) else [calls]))


def _call(stored: Any) -> Call:
    stored = from_json(stored, "a tool call")
    items = stored.items() if isinstance(stored, Mapping) else ()
    call = {key: value for key, value in items if value is not None}
    function = from_json(call.get("function", call), "a tool call")
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadRecord(f'it has the tool call {shown(stored)}. Give the call a "name".')
    what = f"the call of {quote(function['name'])}"
    arguments = from_json(function.get("arguments") or function.get("parameters") or {}, what)
    if not isinstance(arguments, Mapping):
        raise BadRecord(f"{what} has the arguments {shown(arguments)}. Give a JSON object.")
    rest = {k: v for k, v in call.items() if k not in ("name", "arguments", "parameters")}
    function = {"name": function["name"], "arguments": dict(arguments)}
    return rest | {"type": "function", "function": function}


def _tool(tool: Any) -> Any:
    if isinstance(tool, str) and tool.lstrip().startswith("{"):
        tool = from_json(tool, "a tool")
    is_bare = isinstance(tool, Mapping) and "name" in tool and "function" not in tool
    if is_bare and tool.get("type", "function") == "function":
        return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
    return tool
