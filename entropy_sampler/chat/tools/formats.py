"""The tool-call format of each model family, in the notation that calls.py describes."""

from dataclasses import replace

from entropy_sampler.chat.tools.calls import CallFormat, Parameters

_NAMED_PARAMETERS = '{"name": "$name", "parameters": $arguments}'
_M3 = "]<]minimax[>["

HERMES = CallFormat("<tool_call>", "\n$object\n</tool_call>", "\n<tool_call>")


def _json_list(start: str, end: str = "") -> CallFormat:
    return CallFormat(f"{start}[", "$object", ", ", f"]{end}")


def _function_tags(tag: str) -> CallFormat:
    return CallFormat(
        f"<{tag}>",
        "\n<function=$name>\n$arguments</function>",
        f"\n</{tag}>\n<{tag}>",
        f"\n</{tag}>",
        Parameters("<parameter=$key>\n$value\n</parameter>\n"),
    )


def _invoke_tags(outer: str, prefix: str = "", attribute: str = "") -> CallFormat:
    parameter = f'<{prefix}parameter name="$key"{attribute}>$value</{prefix}parameter>\n'
    return CallFormat(
        f"<{prefix}{outer}>",
        f'\n<{prefix}invoke name="$name">\n$arguments</{prefix}invoke>',
        "",
        f"\n</{prefix}{outer}>",
        Parameters(parameter, type_names=("true", "false")),
    )


def _key_tags(tag: str, *, is_listed: bool, after_name: str = "") -> CallFormat:
    """`tag` has `{}` where a tag's own name goes."""
    calls, call, key, value = map(tag.format, ("tool_calls", "tool_call", "arg_key", "arg_value"))
    body = f"$name{after_name}\n$arguments</{call}>"
    parameters = Parameters(f"<{key}>$key</{key}>\n<{value}>$value</{value}>\n")
    if is_listed:
        return CallFormat(f"<{calls}>", f"\n<{call}>{body}", "", f"\n</{calls}>", parameters)
    return CallFormat(f"<{call}>", body, f"\n<{call}>", "", parameters)


def _deepseek(call: str) -> CallFormat:
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    return CallFormat("<｜tool▁calls▁begin｜>", call, "\n", "<｜tool▁calls▁end｜>")


_QWEN = _function_tags("tool_call")
_QWEN_WITHOUT_START = replace(_QWEN, start="<function=", call="$name>\n$arguments</function>")
_LLAMA_3 = CallFormat("", "<?<|python_tag|>?>$object", object=_NAMED_PARAMETERS)
_HARMONY = (
    "<?<|channel|>$id?> to=functions.$name$id<?<|channel|>$id?><?<|constrain|>$id?>"
    "<|message|>$arguments"
)
_MUSE = _invoke_tags("function_calls", "atem:")
_COMMAND = CallFormat(
    "<|START_ACTION|>[",
    "\n    $object",
    ",",
    "\n]<|END_ACTION|>",
    object='{"tool_call_id": "$id", "tool_name": "$name", "parameters": $arguments}',
)

# A template gets the first that parses a call as it renders one, so those without tags come last.
FORMATS = {
    "Hermes": HERMES,  # Also Qwen2.5, Qwen3, SmolLM3, Granite 4 and Reka.
    "Seed-OSS": _function_tags("seed:tool_call"),
    "Qwen3-Coder": replace(  # Also Qwen3.5, Nemotron 3, Step 3.5 and LFM3.
        _QWEN, ends_reasoning=True, others=(_QWEN_WITHOUT_START, HERMES)
    ),
    "Functionary 3.1": CallFormat("<function=", "$name>$arguments</function>", "<function="),
    "GLM": _key_tags("{}", is_listed=False),  # Also Ling, Laguna and Spark.
    "K2 Horizon": _key_tags("ifm|{}", is_listed=True),
    "Hy3": _key_tags("{}:opensource", is_listed=True, after_name="<tool_sep:opensource>"),
    "Gemma 4": CallFormat(
        "<|tool_call>",
        "call:$name{$arguments}<tool_call|>",
        "<|tool_call>",
        parameters=Parameters("$key:$value", ",", quote='<|"|>'),
    ),
    "DeepSeek R1": _deepseek("function<｜tool▁sep｜>$name\n```json\n$arguments\n```"),
    "DeepSeek V3.1": _deepseek("$name<｜tool▁sep｜>$arguments"),
    "DeepSeek V3.2": _invoke_tags("function_calls", "｜DSML｜", ' string="$type"'),
    "DeepSeek V4": _invoke_tags("tool_calls", "｜DSML｜", ' string="$type"'),
    "Kimi K2": CallFormat(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>$arguments"
        "<|tool_call_end|>",
        "",
        "<|tool_calls_section_end|>",
    ),
    "Kimi K3": CallFormat(
        "<|open|>tools<|sep|>",
        '<|open|>call tool="$name" index="$id"<|sep|>$arguments<|close|>call<|sep|>',
        "",
        "<|close|>tools<|sep|>",
        Parameters('<|open|>argument key="$key" type="$type"<|sep|>$value<|close|>argument<|sep|>'),
    ),
    "MiniMax M1": CallFormat("<tool_calls>", "\n$object", "", "\n</tool_calls>"),
    "MiniMax M2": _invoke_tags("minimax:tool_call"),
    "MiniMax M3": CallFormat(
        f"{_M3}<tool_call>",
        f'\n{_M3}<invoke name="$name">$arguments{_M3}</invoke>',
        "",
        f"\n{_M3}</tool_call>",
        Parameters(f"{_M3}<$key>$value{_M3}</$key>", nests=True),
    ),
    "MiniCPM5": CallFormat(
        '<function name="',
        '$name">$arguments</function>',
        '\n<function name="',
        parameters=Parameters('<param name="$key"><?<![CDATA[?>$value<?]]>?></param>'),
    ),
    "LFM2": CallFormat(
        "<|tool_call_start|>[",
        "$name($arguments)",
        ", ",
        "]<|tool_call_end|>",
        Parameters("$key=$value", ", "),
    ),
    "Mistral Nemo": _json_list("[TOOL_CALLS]"),
    "Mistral": CallFormat("[TOOL_CALLS]", "$name<?[CALL_ID]$id?>[ARGS]$arguments", "[TOOL_CALLS]"),
    "Nemotron Nano 2": _json_list("<TOOLCALL>", "</TOOLCALL>"),
    "Apriel": _json_list("<tool_calls>", "</tool_calls>"),
    "FireFunction": _json_list("functools"),
    "Apertus": CallFormat("<|tools_prefix|>[", '{"$name": $arguments}', ", ", "]<|tools_suffix|>"),
    "Command": _COMMAND,
    "Command R+": replace(
        _COMMAND,
        start="Action:\n```json\n[",
        end="\n]```",
        object='{"tool_name": "$name", "parameters": $arguments}',
    ),
    "GigaChat 3": CallFormat("<|message_sep|>\n\nfunction call<|role_sep|>\n", "$object"),
    "GigaChat 3.1": CallFormat("<|function_call|>", "$object"),
    "Solar Open": CallFormat(
        "<|tool_calls|>",
        "<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>$arguments"
        "<|tool_call:end|>",
        "",
    ),
    "Harmony": CallFormat(  # gpt-oss and LLM-jp.
        "",
        "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
        signs=("to=functions.", "commentary to="),
        others=(
            CallFormat("", _HARMONY),
            CallFormat("", _HARMONY.replace("functions.", ""), is_ambiguous=True),
        ),
    ),
    "Muse": replace(
        _MUSE,
        start="",
        call=f" to=$name<|message|>{_MUSE.start}{_MUSE.call}{_MUSE.end}",
        between="<|eom|><|start|>assistant",
        end="",
        others=(_MUSE,),
    ),
    "Inkling": CallFormat(
        "",
        "$name<|content_invoke_tool_json|>$object<|end_message|>",
        "<|message_model|>",
        object='{"name":"$name","args":$arguments}',
        signs=("<|content_invoke_tool_json|>",),
    ),
    "Llama 3": replace(
        _LLAMA_3,
        signs=("<|python_tag|>", '"name"', '"type"'),
        others=(replace(_LLAMA_3, between=";"),),
    ),
    "Functionary 3.2": CallFormat(  # Its prompt ends in the first `>>>`.
        "", "$name\n$arguments", ">>>", others=(CallFormat(">>>", "$name\n$arguments"),)
    ),
}
