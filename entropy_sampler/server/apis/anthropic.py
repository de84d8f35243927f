"""Anthropic's Messages API."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from entropy_sampler.events import Result
from entropy_sampler.server.apis.chat import count_tokens
from entropy_sampler.server.apis.chat_replies import Block, BlockFormatter
from entropy_sampler.server.apis.conversation import Content, Part, TemplateFields, text_of_content
from entropy_sampler.server.backend import Backend
from entropy_sampler.server.bodies import Body, openapi_body
from entropy_sampler.server.constraints import ResponseFormat
from entropy_sampler.server.encoding import Json
from entropy_sampler.server.errors import ApiError
from entropy_sampler.server.fields import GenerationFields, Stops
from entropy_sampler.server.options import MAX_MESSAGES, MAX_TOOLS
from entropy_sampler.server.request import CompletionRequest
from entropy_sampler.server.responses import generate

router = APIRouter()

# Claude Code starts its system prompt with a line that changes each time, and defeats the cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
# For each kind of block: its type, its delta's type, and the key of the delta's text.
_NAMES = {
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "content": ("text", "text_delta", "text"),
    "call": ("tool_use", "input_json_delta", "partial_json"),
}


class InputBlock(Body):
    type: str = Field(max_length=100)
    text: str | None = None
    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: Content = None
    is_error: bool | None = None


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[InputBlock], Field(fail_fast=True)]

    def as_openai(self) -> Iterator[Json]:
        """Each tool result is a message of its own, before the text beside it."""
        if isinstance(self.content, str):
            yield {"role": self.role, "content": self.content}
            return
        texts, thoughts, calls = list[str](), list[str](), list[Json]()
        for block in self.content:
            if block.type == "tool_result":
                text = text_of_content(block.content, is_result=True)
                text = f"Error: {text}" if block.is_error else text
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": text}
            elif block.type == "tool_use":
                function = {"name": block.name, "arguments": block.input}
                calls.append({"id": block.id, "function": function})
            elif block.type == "thinking":
                thoughts.append(block.thinking)
            elif block.type != "redacted_thinking":
                texts.append(Part(type=block.type, text=block.text).as_text())
        if texts or thoughts or calls or not self.content:
            message: Json = {"role": self.role, "content": "\n".join(texts), "tool_calls": calls}
            yield message | {"reasoning_content": "\n".join(thoughts) or None}


class InputTool(Body):
    type: str | None = Field(None, max_length=100)
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class OutputConfig(Body):
    effort: str | None = None
    format: ResponseFormat | None = None


class MessagesFields(TemplateFields, GenerationFields):
    messages: list[InputMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Content = None
    tools: list[InputTool] | None = Field(None, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice | None = None
    stop_sequences: Stops = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = None

    def model_post_init(self, _context: Any) -> None:
        config = self.output_config or OutputConfig()
        self.response_format = config.format or self.output_format or self.response_format
        self.reasoning_effort = config.effort or self.reasoning_effort
        self.stopping_strings = self.stop_sequences or self.stopping_strings


def parse(fields: MessagesFields, backend: Backend) -> CompletionRequest:
    system, choice = text_of_content(fields.system), fields.tool_choice or ToolChoice()
    system = _BILLING_HEADER.sub("", system)
    messages = [each for message in fields.messages for each in message.as_openai()]
    own = [tool for tool in fields.tools or () if tool.type in (None, "custom")]
    conversation = fields.with_messages(
        messages=[{"role": "system", "content": system}, *messages] if system else messages,
        tools=[{"function": t.model_dump() | {"parameters": t.input_schema}} for t in own],
        tool_choice={"function": {"name": choice.name}} if choice.type == "tool" else choice.type,
        parallel_tool_calls=not choice.disable_parallel_tool_use,
    )
    return CompletionRequest(
        fields=fields,
        prompts=[conversation.prompt(backend.encoder.chat)],
        skipped_tools=[str(t.type) for t in fields.tools or () if t.type not in (None, "custom")],
    )


class MessagesFormatter(BlockFormatter[MessagesFields]):
    reports_timings = False

    def started(self) -> list[Json]:
        return [{"type": "message_start", "message": self._message([])}]

    def opened(self, block: Block) -> list[Json]:
        empty = _content(block, "")
        return [{"type": "content_block_start", "index": block.index, "content_block": empty}]

    def extended(self, block: Block, text: str) -> Json:
        _, kind, key = _NAMES[block.kind]
        return _delta(block, {"type": kind, key: text})

    def closed(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        signature = _delta(block, {"type": "signature_delta", "signature": ""})
        return [signature, stop] if block.kind == "reasoning" else [stop]

    def finished(self, result: Result) -> list[Json]:
        last = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return [last | self.generation.finish_fields(result), {"type": "message_stop"}]

    def empty_chunk(self, index: int) -> Json:
        return {"type": "ping"}

    def error_chunk(self, error: ApiError) -> Json:
        return {"type": "error", **error.body}

    def merge(self, chunks: list[list[Json]]) -> Json:
        message = self._message([_content(block, block.text) for block in self.reply.blocks])
        return message | (self.generation.finish_fields(self.result) if self.result else {})

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": f"msg_{self.generation.id}",
            "type": "message",
            "role": "assistant",
            "model": self.generation.model,
            "content": content,
            **self._ending(),
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        result, reason = self.result, None
        if result and result.finish_reason == "length":
            reason = "max_tokens"
        elif result:
            reason = "stop_sequence" if result.stop_string else "end_turn"
            reason = "tool_use" if self.reply.calls else reason
        return {"stop_reason": reason, "stop_sequence": result and result.stop_string}

    def _usage(self) -> Json:
        """Here `input_tokens` leaves out those from the cache."""
        cached = self.job.stats.cached_tokens
        return {
            "input_tokens": len(self.job.request.prompt) - cached,
            "cache_read_input_tokens": cached,
            "output_tokens": len(self.result.token_ids) if self.result else 0,
        }


def _content(block: Block, text: str) -> Json:
    kind = _NAMES[block.kind][0]
    if block.kind != "call":
        return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})
    return {"type": kind, "id": block.id, "name": block.name, "input": json.loads(text or "{}")}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


@router.post("/v1/messages", **openapi_body(MessagesFields))
async def messages(request: Request) -> Response:
    return await generate(request, MessagesFields, parse, MessagesFormatter)


@router.post("/v1/messages/count_tokens", **openapi_body(MessagesFields))
async def input_tokens(request: Request) -> Json:
    return await count_tokens(request, MessagesFields, parse)
