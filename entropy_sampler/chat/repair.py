"""Reshapes a conversation that a chat template would refuse, or would drop a part of."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

from entropy_sampler.chat.tools.calls import Call, CallFormat

Message = Mapping[str, Any]
_Mend = Callable[[list[Message]], list[Message]]

AFTER_PROMPT = "\ufdd6"
"""This key on a last message asks for its text to follow the prompt for a new reply."""
_FILLER = "..."


def repaired(
    messages: Sequence[Message], is_shown: Callable[[list[Message]], bool], calls: CallFormat
) -> list[Message] | None:
    """The messages with as few changes as the template needs. None if no change helps."""
    mends: list[_Mend] = [
        _names_as_text,
        _one_call_a_turn,
        partial(_calls_as_text, calls),
        _results_as_user,
        _later_system_as_user,
        _system_as_user,
        _merge_neighbours,
        _user_first,
        _continue_after_prompt,
        _with_empty_reasoning,
    ]

    def changed_by(chosen: list[_Mend]) -> list[Message]:
        return reduce(lambda changed, mend: mend(changed), chosen, list(messages))

    if not is_shown(best := changed_by(mends)):
        return None
    # Those that take the text furthest from what the model was trained on are given up first.
    for spare in [mends[index] for index in (9, 5, 3, 2, 4, 1, 7, 6, 8, 0)]:
        fewer = [mend for mend in mends if mend is not spare]
        if (candidate := changed_by(fewer)) == best or is_shown(candidate):
            mends, best = fewer, candidate
    return best


def _names_as_text(messages: list[Message]) -> list[Message]:
    """A speaker's name goes before the text, as in `Mara: Hello.`"""

    def as_text(message: Message) -> Message:
        label, content = f"{message['name']}:", message["content"]
        is_silent = not content and message.get("tool_calls")
        content = content if is_silent or content.startswith(label) else f"{label} {content}"
        return {key: value for key, value in message.items() if key != "name"} | {
            "content": content
        }

    return [as_text(m) if m.get("name") and m["role"] != "tool" else m for m in messages]


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each further call of a turn moves to just before its result."""
    changed: list[Message] = []
    waiting: dict[object, Message] = {}
    for message in messages:
        if message["role"] != "tool":
            changed += waiting.values()
            waiting = {}
        elif turn := waiting.pop(message.get("tool_call_id"), None):
            changed.append(turn)
        if len(calls := message.get("tool_calls") or []) > 1:
            for call in calls:
                waiting[call.get("id")] = {"role": "assistant", "content": "", "tool_calls": [call]}
            message = {**message, "tool_calls": waiting.pop(calls[0].get("id"))["tool_calls"]}
        changed.append(message)
    return changed + list(waiting.values())


def _calls_as_text(calls: CallFormat, messages: list[Message]) -> list[Message]:
    def as_text(message: Message) -> Message:
        functions = (call["function"] for call in message["tool_calls"])
        written = (calls.write(Call(each["name"], each["arguments"])) for each in functions)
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
    opening = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
    return messages[:opening] + _system_as_user(messages[opening:])


def _system_as_user(messages: list[Message]) -> list[Message]:
    return [{**m, "role": "user"} if m["role"] == "system" else m for m in messages]


def _merge_neighbours(messages: list[Message]) -> list[Message]:
    """It also leaves out empty turns, but for a last one of the assistant's."""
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
    opening = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
    if opening < len(messages) and messages[opening]["role"] == "user":
        return messages
    return [*messages[:opening], {"role": "user", "content": _FILLER}, *messages[opening:]]


def _continue_after_prompt(messages: list[Message]) -> list[Message]:
    """Mistral Nemo shows the system prompt only when the last message is the user's."""
    *earlier, last = messages
    return [*earlier, {**last, AFTER_PROMPT: True}] if last["role"] == "assistant" else messages


def _with_empty_reasoning(messages: list[Message]) -> list[Message]:
    """K2 refuses a turn of the assistant's that has no field for its reasoning."""
    return [{"reasoning_content": "", **m} if m["role"] == "assistant" else m for m in messages]
