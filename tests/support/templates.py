"""Small chat templates of our own, each with one habit of a family of real ones."""

import re

PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
REPLY = "{% if add_generation_prompt %}<assistant>{% endif %}"
_ALTERNATING = (
    "{% for m in turns %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) or not m.content %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
)
_SPLIT_SYSTEM = (
    "{% set has_system = messages[0].role == 'system' %}"
    "{% set turns = messages[1:] if has_system else messages %}"
)
STRICT = {
    "no system": "{% set turns = messages %}"
    + _ALTERNATING
    + "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    "<{{ m.role }}>{{ m.content }}{% endfor %}" + REPLY,
    "system in the last turn": _SPLIT_SYSTEM
    + _ALTERNATING
    + "<{{ m.role }}>{% if has_system and loop.last and m.role == 'user' %}"
    "{{ messages[0].content }} {% endif %}{{ m.content }}{% endfor %}" + REPLY,
    "drops later system messages": "{% for m in messages "
    "if m.role != 'system' or m == messages[0] %}"
    "<{{ m.role }}>{{ m.content }}{% endfor %}" + REPLY,
    "needs reasoning": "{% for m in messages if m.role == 'assistant' %}"
    "{{ m.reasoning_content + '' }}{% endfor %}" + PLAIN + REPLY,
    "needs tools": "{% for tool in tools %}{{ tool }}{% endfor %}" + PLAIN + REPLY,
}

_TOOLS = "{% if tools %}{{ tools | tojson }}<tool_call>{% endif %}"


def with_tools(form):
    """It lists the tools, and renders calls in that format."""
    call = form.write("@name@", {"@": "@"}).replace('{"@": "@"}', "@arguments | tojson@")
    call = re.sub("@(.*?)@", r"{{ call.function.\1 }}", call.replace("{", "{{ '{' }}"))
    calls = f"{{% for call in m.tool_calls %}}{call}{{% endfor %}}"
    return _TOOLS + PLAIN.replace("{% endfor", calls + "{% endfor")
