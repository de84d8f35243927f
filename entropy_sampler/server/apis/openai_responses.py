"""OpenAI's Responses API. Nothing is stored, so each request carries its whole conversation."""

from itertools import count
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from entropy_sampler.events import Result
from entropy_sampler.server.apis.chat import count_tokens
from entropy_sampler.server.apis.chat_replies import Block, BlockFormatter
from entropy_sampler.server.apis.conversation import Content, Role, TemplateFields, text_of_content
from entropy_sampler.server.apis.openai import OpenAiFields
from entropy_sampler.server.backend import Backend
from entropy_sampler.server.bodies import Body, openapi_body
from entropy_sampler.server.constraints import ResponseFormat
from entropy_sampler.server.encoding import Json
from entropy_sampler.server.errors import ApiError, unsupported
from entropy_sampler.server.generation import Generation
from entropy_sampler.server.options import MAX_MESSAGES, MAX_TOOL_NAME_LENGTH, MAX_TOOLS
from entropy_sampler.server.request import CompletionRequest
from entropy_sampler.server.responses import generate

router = APIRouter()

# For each kind of block: its item's type and id prefix, its events' name, and the key of its text.
_NAMES = {
    "reasoning": ("reasoning", "rs", "reasoning_text", "text"),
    "content": ("message", "msg", "output_text", "text"),
    "call": ("function_call", "fc", "function_call_arguments", "arguments"),
    "custom": ("custom_tool_call", "ctc", "custom_tool_call_input", "input"),
}
_TOOL_TYPES = ("function", "custom")
_STORED = ("previous_response_id", "conversation", "prompt", "background")


class Item(Body):
    type: str = Field("message", max_length=100)
    role: Role = "user"
    content: Content = None
    summary: Content = None
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: Content = None


class TextOptions(Body):
    format: ResponseFormat | None = None


class ResponsesFields(TemplateFields, OpenAiFields):
    input: str | Annotated[list[Item], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[dict[str, Any]] | None = Field(None, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None

    def flat_tools(self) -> list[Json]:
        """A namespace's tools are listed one by one, as `NAMESPACE.NAME`."""
        flat = []
        for tool in self.tools or ():
            if tool.get("type") != "namespace" or not isinstance(inner := tool.get("tools"), list):
                flat.append(tool)
                continue
            space = str(tool.get("name"))
            if len(space) > MAX_TOOL_NAME_LENGTH:  # Before it is copied for each of its tools.
                message = f"a namespace's name has over {MAX_TOOL_NAME_LENGTH} characters."
                raise ApiError(400, message, param="tools")
            own = (each for each in inner if isinstance(each, dict))
            flat += [e | {"name": f"{space}.{e.get('name')}", "namespace": space} for e in own]
        return flat

    def model_post_init(self, _context: Any) -> None:
        self.response_format = (self.text.format if self.text else None) or self.response_format
        if self.max_output_tokens is not None:
            self.max_completion_tokens = self.max_output_tokens


def parse(fields: ResponsesFields, backend: Backend) -> CompletionRequest:
    if name := next((name for name in _STORED if getattr(fields, name)), None):
        raise unsupported(name, "stored responses, conversations and prompts are")
    system = [{"role": "system", "content": fields.instructions}] if fields.instructions else []
    given, choice, tools = fields.input, fields.tool_choice, fields.flat_tools()
    if isinstance(choice, dict) and isinstance(allowed := choice.get("tools"), list):
        choice = {"allowed_tools": choice | {"tools": _nested(allowed)}}
    elif isinstance(choice, dict):
        choice = next(iter(_nested([choice])), choice)
    items = [Item(type="message", content=given)] if isinstance(given, str) else given
    conversation = fields.with_messages(
        messages=[*system, *_messages(items)],
        tools=_nested(tools),
        tool_choice=choice,
        parallel_tool_calls=fields.parallel_tool_calls,
    )
    return CompletionRequest(
        fields=fields,
        prompts=[conversation.prompt(backend.encoder.chat)],
        skipped_tools=[str(t.get("type")) for t in tools if t.get("type") not in _TOOL_TYPES],
    )


def _nested(tools: list[Any]) -> list[Json]:
    """The client's own tools, as the chat API has them."""
    own = (tool for tool in tools if isinstance(tool, dict) and tool.get("type") in _TOOL_TYPES)
    return [{"type": tool["type"], tool["type"]: tool} for tool in own]


def _messages(items: list[Item]) -> list[Json]:
    """A reply's reasoning, text and calls are separate items, and become one message."""
    messages: list[Json] = []

    def reply(*, unless_it_has: tuple[str, ...]) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, unless_it_has)):
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return messages[-1]

    for item in items:
        if item.type == "reasoning":
            message = reply(unless_it_has=("reasoning_content", "content", "tool_calls"))
            message["reasoning_content"] = text_of_content(item.content or item.summary)
        elif item.type in ("function_call", "custom_tool_call"):
            name = f"{item.namespace}.{item.name}" if item.namespace else item.name
            function = {"name": name, "arguments": item.arguments, "input": item.input}
            reply(unless_it_has=())["tool_calls"].append({"id": item.call_id, "function": function})
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif item.type != "message":
            message_text = f"an input item of type {item.type!r} is not supported by this server."
            raise ApiError(400, message_text, param="input")
        elif item.role == "assistant":
            has_called = messages and messages[-1].get("tool_calls")
            parts = reply(unless_it_has=() if has_called else ("content",))["content"]
            if text := text_of_content(item.content):
                parts.append({"type": "text", "text": text})
        else:
            messages.append({"role": item.role, "content": item.content})
    return messages


class ResponsesFormatter(BlockFormatter[ResponsesFields]):
    def __init__(self, fields: ResponsesFields, backend: Backend, generation: Generation) -> None:
        super().__init__(fields, backend, generation)
        self._numbers = count()
        # In this mode, a number such as 1e999 becomes null.
        self._given = fields.model_dump(mode="json", include={"tools", "tool_choice"})
        self._namespaces = {str(t.get("name")): t.get("namespace") for t in fields.flat_tools()}

    def started(self) -> list[Json]:
        return [self._event("created", response=self._response()), self.empty_chunk(0)]

    def opened(self, block: Block) -> list[Json]:
        item = self._item(block, is_done=False)
        events = [self._event("output_item.added", output_index=block.index, item=item)]
        if not block.name:
            events.append(self._event("content_part.added", block, part=_part(block, "")))
        return events

    def extended(self, block: Block, text: str) -> Json:
        return self._event(f"{_NAMES[block.kind][2]}.delta", block, delta=text, logprobs=[])

    def closed(self, block: Block) -> list[Json]:
        _, _, name, key = _NAMES[block.kind]
        more: Json = {"name": block.name} if block.name else {"logprobs": []}
        events = [self._event(f"{name}.done", block, **{key: block.text}, **more)]
        if not block.name:
            events.append(self._event("content_part.done", block, part=_part(block, block.text)))
        item = self._item(block, is_done=True)
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def finished(self, result: Result) -> list[Json]:
        # Also for a reply that is cut short, as llama-server does: the SDK's `stream` needs it.
        return [self._event("completed", response=self._response())]

    def empty_chunk(self, index: int) -> Json:
        return self._event("in_progress", response=self._response())

    def error_chunk(self, error: ApiError) -> Json:
        details = {"code": "server_error", "message": str(error)}
        failed = self._response() | {"status": "failed", "error": details}
        return self._event("failed", response=failed) | error.body

    def merge(self, chunks: list[list[Json]]) -> Json:
        return self._response() | {"timings": self.timings(0)}

    def _event(self, name: str, block: Block | None = None, /, **fields: Any) -> Json:
        if block:
            fields |= {"item_id": _item_id(block), "output_index": block.index}
            fields |= {} if block.name else {"content_index": 0}
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _item(self, block: Block, *, is_done: bool) -> Json:
        kind, _, _, key = _NAMES[block.kind]
        is_cut = self.reply.is_cut and block is self.reply.blocks[-1]
        status = "in_progress" if not is_done else "incomplete" if is_cut else "completed"
        item: Json = {"type": kind, "id": _item_id(block), "status": status}
        if not block.name:
            more: Json = {"summary": []} if block.kind == "reasoning" else {"role": "assistant"}
            return item | more | {"content": [_part(block, block.text)] if is_done else []}
        item |= {"call_id": block.id, "name": block.name, key: block.text if is_done else ""}
        if space := self._namespaces.get(block.name):
            item |= {"namespace": space, "name": block.name.removeprefix(f"{space}.")}
        return item

    def _response(self) -> Json:
        fields, result = self.fields, self.result
        response: Json = {
            "id": f"resp_{self.generation.id}",
            "object": "response",
            "created_at": self.generation.created,
            "model": self.generation.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "tools": self._given["tools"] or [],
            "tool_choice": self._given["tool_choice"] or "auto",
            "parallel_tool_calls": fields.parallel_tool_calls is not False,
        }
        if result is None:
            return response
        prompt, output = len(result.prompt_token_ids), len(result.token_ids)
        cached, is_cut = result.stats.cached_tokens, self.reply.is_cut
        return response | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block, is_done=True) for block in self.reply.blocks],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": output,
                "output_tokens_details": {"reasoning_tokens": self.reply.reasoning_tokens},
                "total_tokens": prompt + output,
            },
            **self.generation.finish_fields(result),
        }


def _item_id(block: Block) -> str:
    return f"{_NAMES[block.kind][1]}_{block.id}"


def _part(block: Block, text: str) -> Json:
    more: Json = {"annotations": [], "logprobs": []} if block.kind == "content" else {}
    return {"type": _NAMES[block.kind][2], "text": text, **more}


@router.post("/v1/responses", **openapi_body(ResponsesFields))
@router.post("/responses", include_in_schema=False)
async def responses(request: Request) -> Response:
    return await generate(request, ResponsesFields, parse, ResponsesFormatter)


@router.post("/v1/responses/input_tokens", **openapi_body(ResponsesFields))
@router.post("/responses/input_tokens", include_in_schema=False)
async def input_tokens(request: Request) -> Json:
    counted = await count_tokens(request, ResponsesFields, parse)
    return {"object": "response.input_tokens"} | counted
