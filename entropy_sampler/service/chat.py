"""POST /v1/chat/completions."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from entropy_sampler.events import Finished, Token
from entropy_sampler.service.backend import Backend
from entropy_sampler.service.bodies import documented
from entropy_sampler.service.errors import ApiError, unsupported
from entropy_sampler.service.fields import Body
from entropy_sampler.service.openai_shapes import OpenAiFields, OpenAiFormat
from entropy_sampler.service.options import MAX_LOGPROBS, MAX_MESSAGES
from entropy_sampler.service.replies import Json, generate, token_entry
from entropy_sampler.text.fitting import PromptFitter
from entropy_sampler.text.reasoning import TAGS, ReasoningSplitter, starts_inside_reasoning

router = APIRouter()

# Open WebUI's requests for titles, tags and follow-ups are asked once and never continued.
_BACKGROUND_TASK = "### Task:"


class Part(Body):
    type: str = Field(max_length=100)
    text: str | None = None


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Annotated[list[Part], Field(fail_fast=True)] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Any = None
    function_call: Any = None

    def for_template(self) -> dict[str, str]:
        if self.role in ("tool", "function") or self.tool_calls or self.function_call:
            raise ApiError(400, "tool calls are not supported by this server.", param="messages")
        parts = self.content if isinstance(self.content, list) else []
        for part in parts:
            if part.type != "text" or part.text is None:
                message = (
                    f"only text is supported by this server, not a part of type {part.type!r}."
                )
                raise ApiError(400, message, param="messages")
        text = (
            self.content if isinstance(self.content, str) else "".join(p.text or "" for p in parts)
        )
        extras = self.model_dump(include={"name", "reasoning_content"}, exclude_none=True)
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": text,
            **extras,
        }


class TemplateSwitches(Body):
    enable_thinking: bool | None = None


class ChatFields(OpenAiFields):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    chat_template_kwargs: TemplateSwitches | None = None
    tools: Any = None
    tool_choice: Any = None
    functions: Any = None
    audio: Any = None
    modalities: Any = None

    def refuse_unsupported(self) -> None:
        if self.tool_choice not in (None, "none", "auto"):
            raise unsupported("tool_choice", "tools are")
        for name in ("tools", "functions"):
            if getattr(self, name) and self.tool_choice != "none":
                raise unsupported(name, "tools are")
        if self.audio or self.modalities not in (None, [], ["text"]):
            raise unsupported("audio" if self.audio else "modalities", "audio is")


class ChatFormat(OpenAiFormat):
    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, backend: Backend, fields: ChatFields) -> None:
        messages = [message.for_template() for message in fields.messages]
        switches = (fields.chat_template_kwargs or TemplateSwitches()).model_dump(exclude_none=True)
        text = backend.encoder.render_chat(messages, **switches)
        settings = backend.settings_for(fields)
        generation = backend.prepare(
            fields,
            settings,
            [PromptFitter(backend.encoder, settings).chat(messages, text, **switches)],
            top_logprobs=fields.top_logprobs or 0 if fields.logprobs else None,
            expendable=len(messages) == 1 and messages[0]["content"].startswith(_BACKGROUND_TASK),
        )
        super().__init__(backend, generation, fields)
        begun = messages[-1]["content"] if messages[-1]["role"] == "assistant" else ""
        is_inside = starts_inside_reasoning(backend.encoder.revealed(text), begun)
        is_all_answer = bool(generation.settings.grammar or generation.settings.json_schema)
        start = (False, True) if is_all_answer else (is_inside, bool(begun))
        self._splitters = [ReasoningSplitter(*start) for _ in generation.jobs]

    def parts(self, index: int, event: Token | Finished, position: int) -> Iterator[Json]:
        if position == 0:
            yield {"delta": {"role": "assistant", "content": ""}}
        text, job = event.text, self.generation.jobs[index]
        part: Json = {}
        if isinstance(event, Token):
            token = event.step.token_id
            if not self._vocab.piece(token) and self._vocab.text(token) in TAGS:
                text += self._vocab.text(token)  # Some models make the tags control tokens.
            if job.request.top_logprobs is not None:
                scored = job.output.logprobs[position]
                entry = token_entry(self._vocab, token, scored.healed, logprob=scored.logprob)
                entry["top_logprobs"] = [
                    token_entry(self._vocab, other, scored.healed, logprob=value)
                    for other, value in scored.top
                ]
                part["logprobs"] = {"content": [entry], "refusal": None}
        reasoning, content = self._splitters[index].push(text, final=isinstance(event, Finished))
        delta = {"reasoning_content": reasoning, "content": content}
        delta = {key: value for key, value in delta.items() if value}
        if isinstance(event, Token):
            yield {"delta": delta or {"content": ""}, **part}
            return
        if delta:
            yield {"delta": delta}
        is_empty = job.request.top_logprobs is not None and position == 0
        yield {"delta": {}, "logprobs": {"content": [], "refusal": None} if is_empty else None}

    def finish(self, choice: Json) -> Json:
        choice["message"] = {**choice.pop("delta"), "refusal": None}
        return choice


@router.post("/v1/chat/completions", **documented(ChatFields))
async def chat_completions(request: Request) -> Response:
    return await generate(request, ChatFields, ChatFormat)
