"""OpenAI's chat completions API, and llama-server's routes that render or count a chat prompt."""

import secrets
from collections.abc import Iterator
from typing import Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from entropy_sampler.chat.replies import parser_for
from entropy_sampler.chat.tools.calls import Call, to_json
from entropy_sampler.errors import PromptTooLongError
from entropy_sampler.events import Finished, Token
from entropy_sampler.server.apis.messages import CALL_ID_LENGTH, ConversationFields
from entropy_sampler.server.apis.openai import OpenAiFields, OpenAiFormatter
from entropy_sampler.server.backend import Backend
from entropy_sampler.server.bodies import openapi_body
from entropy_sampler.server.encoding import Json, token_entry
from entropy_sampler.server.errors import as_llama_error, unsupported
from entropy_sampler.server.generation import Generation
from entropy_sampler.server.options import MAX_LOGPROBS
from entropy_sampler.server.request import CompletionRequest
from entropy_sampler.server.responses import generate, handle

router = APIRouter()

# Open WebUI's requests for titles, tags and follow-ups are never continued, so not cached.
_BACKGROUND_TASK = "### Task:"


class ChatFields(ConversationFields, OpenAiFields):
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    audio: Any = None
    modalities: Any = None

    def reasoning_budgets(self) -> list[Any]:
        nested = [each for each in (self.reasoning, self.thinking) if isinstance(each, dict)]
        keys = ("max_tokens", "budget_tokens")
        return super().reasoning_budgets() + [each.get(key) for each in nested for key in keys]


def parse(fields: ChatFields, backend: Backend) -> CompletionRequest:
    if fields.audio or fields.modalities not in (None, [], ["text"]):
        raise unsupported("audio" if fields.audio else "modalities", "audio is")
    prompt = fields.prompt(backend.encoder.chat)
    first, *others = prompt.messages
    return CompletionRequest(
        fields=fields,
        prompts=[prompt],
        top_logprobs=(fields.top_logprobs or 0) if fields.logprobs else None,
        expendable=not others and first["content"].startswith(_BACKGROUND_TASK),
    )


class ChatFormatter(OpenAiFormatter[ChatFields]):
    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"
    response_object = "chat.completion"
    empty_part: ClassVar[Json] = {"delta": {}}
    empty_content: str | None = ""

    def __init__(self, fields: ChatFields, backend: Backend, generation: Generation) -> None:
        super().__init__(fields, backend, generation)
        reply = generation.jobs[0].request.layout.reply
        self._is_one_call = bool(reply.tools and not reply.tools.is_parallel)
        self._readers = [parser_for(reply) for _ in generation.jobs]
        self._call_counts = [0] * len(generation.jobs)

    def parts(self, index: int, event: Token | Finished, position: int) -> Iterator[Json]:
        if position == 0:
            yield {"delta": {"role": "assistant", "content": self.empty_content}}
        parsed = self._readers[index].push(event.text, final=isinstance(event, Finished))
        calls = [entry for call in parsed.calls if (entry := self._call_entry(index, call))]
        texts = {"reasoning_content": parsed.reasoning, "content": parsed.content}
        delta = {key: value for key, value in {**texts, "tool_calls": calls}.items() if value}
        wants_logprobs = self.generation.jobs[index].request.top_logprobs is not None
        if isinstance(event, Token):
            part = {"logprobs": self._logprobs(index, position)} if wants_logprobs else {}
            yield {"delta": delta or {"content": self.empty_content}, **part}
            return
        if delta:
            yield {"delta": delta}
        is_empty = wants_logprobs and position == 0
        has_called = self._call_counts[index] and event.result.finish_reason == "stop"
        yield {
            "delta": {},
            "logprobs": {"content": [], "refusal": None} if is_empty else None,
            **({"finish_reason": "tool_calls"} if has_called else {}),
        }

    def finish_choice(self, choice: Json) -> Json:
        message: Json = {**choice.pop("delta"), "refusal": None}
        choice["message"] = message
        for call in message.get("tool_calls", ()):
            del call["index"]
        message["content"] = message["content"] or (None if "tool_calls" in message else "")
        return choice

    def _call_entry(self, index: int, call: Call) -> Json | None:
        if self._is_one_call and self._call_counts[index]:
            return None
        self._call_counts[index] += 1
        return {
            "index": self._call_counts[index] - 1,
            "id": secrets.token_hex(CALL_ID_LENGTH)[:CALL_ID_LENGTH],
            "type": "function",
            "function": {"name": call.name, "arguments": to_json(call.arguments)},
        }

    def _logprobs(self, index: int, position: int) -> Json:
        vocab = self.backend.vocab
        scored = self.generation.jobs[index].output.logprobs[position]
        entry = token_entry(vocab, scored.token, scored.healed, logprob=scored.logprob)
        entry["top_logprobs"] = [
            token_entry(vocab, other, scored.healed, logprob=value) for other, value in scored.top
        ]
        return {"content": [entry], "refusal": None}


class LlamaChatFormatter(ChatFormatter):
    """llama-server sends null where OpenAI sends ""."""

    empty_content = None


@router.post("/v1/chat/completions", **openapi_body(ChatFields))
async def chat_completions(request: Request) -> Response:
    return await generate(request, ChatFields, parse, ChatFormatter)


@router.post("/chat/completions", include_in_schema=False)
async def llama_chat_completions(request: Request) -> Response:
    try:
        return await generate(request, ChatFields, parse, LlamaChatFormatter)
    except PromptTooLongError as error:
        raise as_llama_error(error) from None


@router.post("/apply-template", **openapi_body(ChatFields))
async def apply_template(request: Request) -> Json:
    def render(backend: Backend, fields: ChatFields) -> str:
        prompt, style = fields.prompt(backend.encoder.chat), backend.settings_for(fields).style
        rendered = backend.encoder.chat.render(prompt.messages, prompt.options, style)
        return backend.tokenizer.unescape(rendered.text)

    return {"prompt": await handle(request, ChatFields, render)}


@router.post("/v1/chat/completions/input_tokens", **openapi_body(ChatFields))
@router.post("/chat/completions/input_tokens", include_in_schema=False)
async def input_tokens(request: Request) -> Json:
    def count(backend: Backend, fields: ChatFields) -> Json:
        prompt, style = fields.prompt(backend.encoder.chat), backend.settings_for(fields).style
        tokens = backend.encoder.tokenize(prompt, style)
        return {"object": "response.input_tokens", "input_tokens": len(tokens)}

    return await handle(request, ChatFields, count)
