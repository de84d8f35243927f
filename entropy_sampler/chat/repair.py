"""Repairs a conversation that a chat template would reject or partly drop."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from entropy_sampler.chat.tools.calls import to_json
from entropy_sampler.chat.tools.formats import HERMES

Message = Mapping[str, Any]
_Repair = Callable[[list[Message]], list[Message]]

AFTER_PROMPT = "\ufdd6"
"""A key on the last message: append its text to the generation prompt instead of rendering it."""
_FILLER = "..."


def repaired(
    messages: Sequence[Message], renders_fully: Callable[[list[Message]], bool]
) -> list[Message] | None:
    """The messages with the fewest repairs that make `renders_fully` true, or None."""
    repairs: list[_Repair] = [
        _names_as_text,
        _one_call_per_turn,
        _reply_after_results,
        _calls_as_text,
        _arguments_as_text,
        _results_as_user,
        _later_system_as_user,
        _system_as_user,
        _merge_neighbours,
        _user_first,
        _continue_after_prompt,
        _with_empty_reasoning,
    ]

    def apply(chosen: list[_Repair]) -> list[Message]:
        return reduce(lambda changed, repair: repair(changed), chosen, list(messages))

    if not renders_fully(best := apply(repairs)):
        return None
    # Drop each repair that is not needed, trying the most intrusive ones first.
    # Calls and their results go together first, since a template may count the turns between them.
    for dropped in (
        {_with_empty_reasoning}, {_results_as_user, _calls_as_text, _arguments_as_text},
        {_results_as_user, _calls_as_text}, {_system_as_user}, {_results_as_user},
        {_calls_as_text, _arguments_as_text}, {_later_system_as_user}, {_one_call_per_turn},
        {_reply_after_results}, {_user_first}, {_merge_neighbours}, {_continue_after_prompt},
        {_names_as_text},
    ):  # fmt: skip
        fewer = [repair for repair in repairs if repair not in dropped]
        if (candidate := apply(fewer)) == best or renders_fully(candidate):
            repairs, best = fewer, candidate
    return best


def _names_as_text(messages: list[Message]) -> list[Message]:
    """Moves each speaker's name into the text, as in `Mara: Hello.`"""

    def as_text(message: Message) -> Message:
        label, content = f"{message['name']}:", message["content"]
        is_only_calls = not content and message.get("tool_calls")
        content = content if is_only_calls or content.startswith(label) else f"{label} {content}"
        unnamed = {key: value for key, value in message.items() if key != "name"}
        return unnamed | {"content": content}

    return [as_text(m) if m.get("name") and m["role"] != "tool" else m for m in messages]


def _one_call_per_turn(messages: list[Message]) -> list[Message]:
    """Splits parallel tool calls into separate turns, each just before its result."""
    changed: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if message["role"] != "tool":
            changed += waiting
            waiting = []
        elif waiting:  # Ids may be missing or repeated, and the calls then go in order.
            ids, own = [t["tool_calls"][0].get("id") for t in waiting], message.get("tool_call_id")
            changed.append(waiting.pop(ids.index(own) if own in ids else 0))
        if len(calls := message.get("tool_calls") or []) > 1:
            waiting = [{"role": "assistant", "content": "", "tool_calls": [c]} for c in calls]
            waiting[0] = {**message, "tool_calls": calls[:1]}
        else:
            changed.append(message)
    return changed + waiting


def _reply_after_results(messages: list[Message]) -> list[Message]:
    """Mistral's templates refuse a user's message straight after a tool's."""
    changed: list[Message] = []
    for message in messages:
        if changed and changed[-1]["role"] == "tool" and message["role"] in ("user", "system"):
            changed.append({"role": "assistant", "content": _FILLER})
        changed.append(message)
    return changed


def _arguments_as_text(messages: list[Message]) -> list[Message]:
    """Functionary's template takes them only as a string."""

    def as_text(call: Message) -> Message:
        function = call["function"]
        return {**call, "function": {**function, "arguments": to_json(function["arguments"])}}

    return [
        {**m, "tool_calls": list(map(as_text, m["tool_calls"]))} if m.get("tool_calls") else m
        for m in messages
    ]


def _calls_as_text(messages: list[Message]) -> list[Message]:
    def as_text(message: Message) -> Message:
        functions = (call["function"] for call in message["tool_calls"])
        written = (HERMES.write(each["name"], each["arguments"]) for each in functions)
        content = "\n".join(filter(None, [message["content"], *written]))
        return {"role": message["role"], "content": content}

    return [as_text(message) if message.get("tool_calls") else message for message in messages]


def _results_as_user(messages: list[Message]) -> list[Message]:
    return [
        {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if message["role"] == "tool"
        else message
        for message in messages
    ]


def _later_system_as_user(messages: list[Message]) -> list[Message]:
    first = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
    return messages[:first] + _system_as_user(messages[first:])


def _system_as_user(messages: list[Message]) -> list[Message]:
    return [{**m, "role": "user"} if m["role"] == "system" else m for m in messages]


def _merge_neighbours(messages: list[Message]) -> list[Message]:
    """Merges consecutive messages of one role, and drops empty ones except the last."""
    runs: list[list[Message]] = []
    for number, message in enumerate(messages, 1):
        role, is_last = message["role"], number == len(messages)
        if message["content"] or message.get("tool_calls") or role == "tool" or is_last:
            before = runs[-1][-1] if runs else {}
            if before.get("role") == role != "tool" and not before.get("tool_calls"):
                runs[-1].append(message)
            else:
                runs.append([message])
    runs = [_names_as_text(run) if len(run) > 1 else run for run in runs]
    merged = [{**run[-1], "content": "\n\n".join(m["content"] for m in run)} for run in runs]
    if merged[-1]["role"] == "user" and not merged[-1]["content"]:
        merged[-1]["content"] = _FILLER
    return list(merged)


def _user_first(messages: list[Message]) -> list[Message]:
    first = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
    if first < len(messages) and messages[first]["role"] == "user":
        return messages
    return [*messages[:first], {"role": "user", "content": _FILLER}, *messages[first:]]


def _continue_after_prompt(messages: list[Message]) -> list[Message]:
    """Mistral Nemo shows the system prompt only when the last message is the user's."""
    *earlier, last = messages
    return [*earlier, {**last, AFTER_PROMPT: True}] if last["role"] == "assistant" else messages


def _with_empty_reasoning(messages: list[Message]) -> list[Message]:
    """K2's template rejects an assistant message that has no reasoning field."""
    return [{"reasoning_content": "", **m} if m["role"] == "assistant" else m for m in messages]
