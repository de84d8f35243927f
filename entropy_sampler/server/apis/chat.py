"""OpenAI's chat completions API, and llama-server's routes that render or count a chat prompt."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from entropy_sampler.errors import PromptTooLongError
from entropy_sampler.events import Finished, Token
from entropy_sampler.server.apis.chat_replies import Block, ParsedReply
from entropy_sampler.server.apis.conversation import ConversationFields
from entropy_sampler.server.apis.openai import OpenAiFields, OpenAiFormatter
from entropy_sampler.server.backend import Backend
from entropy_sampler.server.bodies import openapi_body
from entropy_sampler.server.encoding import Json, token_entry
from entropy_sampler.server.errors import as_llama_error, unsupported
from entropy_sampler.server.formatter import F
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


async def count_tokens(
    request: Request, body: type[F], parse: Callable[[F, Backend], CompletionRequest]
) -> Json:
    """For each chat API's route that counts the tokens of a request's prompt."""

    def count(backend: Backend, fields: F) -> Json:
        prompt, style = parse(fields, backend).prompts[0], backend.settings_for(fields).style
        return {"input_tokens": len(backend.encoder.tokenize(prompt, style))}

    return await handle(request, body, count)


class ChatFormatter(OpenAiFormatter[ChatFields]):
    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"
    response_object = "chat.completion"
    empty_part: ClassVar[Json] = {"delta": {}}
    empty_content: str | None = ""

    def __init__(self, fields: ChatFields, backend: Backend, generation: Generation) -> None:
        super().__init__(fields, backend, generation)
        reply = generation.jobs[0].request.layout.reply
        is_streamed = bool(fields.stream)
        self._replies = [ParsedReply(reply, is_streamed=is_streamed) for _ in generation.jobs]

    @property
    def reasoning_tokens(self) -> int:
        return sum(reply.reasoning_tokens for reply in self._replies)

    def parts(self, index: int, event: Token | Finished, position: int) -> Iterator[Json]:
        if position == 0:
            yield {"delta": {"role": "assistant", "content": self.empty_content}}
        reply, delta = self._replies[index], Json()
        for block, text, is_new in reply.push(event):
            if block.name:
                entry = {"index": reply.calls.index(block), **_call_entry(block, text, is_new)}
                delta.setdefault("tool_calls", []).append(entry)
            else:
                key = "reasoning_content" if block.kind == "reasoning" else "content"
                delta[key] = delta.get(key, "") + text
        wants_logprobs = self.generation.jobs[index].request.top_logprobs is not None
        if isinstance(event, Token):
            part = {"logprobs": self._logprobs(index, position)} if wants_logprobs else {}
            yield {"delta": delta or {"content": self.empty_content}, **part}
            return
        if delta:
            yield {"delta": delta}
        is_empty = wants_logprobs and position == 0
        has_called = reply.calls and event.result.finish_reason == "stop"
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

    def _logprobs(self, index: int, position: int) -> Json:
        vocab = self.backend.vocab
        scored = self.generation.jobs[index].output.logprobs[position]
        entry = token_entry(vocab, scored.token, scored.healed, logprob=scored.logprob)
        entry["top_logprobs"] = [
            token_entry(vocab, other, scored.healed, logprob=value) for other, value in scored.top
        ]
        return {"content": [entry], "refusal": None}


def _call_entry(block: Block, text: str, is_new: bool) -> Json:
    if not is_new:
        return {"function": {"arguments": text}}
    kind, key = ("custom", "input") if block.kind == "custom" else ("function", "arguments")
    return {"id": block.id, "type": kind, kind: {"name": block.name, key: text}}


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
    return {"object": "response.input_tokens"} | await count_tokens(request, ChatFields, parse)
