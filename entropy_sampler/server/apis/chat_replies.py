"""What the formatters of the three chat APIs share: a parsed reply, and its blocks."""

import json
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from entropy_sampler.chat.replies import Part, Reply, ReplyParser
from entropy_sampler.events import Finished, Result, Token
from entropy_sampler.server.apis.conversation import new_call_id
from entropy_sampler.server.backend import Backend
from entropy_sampler.server.encoding import Json
from entropy_sampler.server.errors import ApiError
from entropy_sampler.server.formatter import F, Formatter
from entropy_sampler.server.generation import Generation


@dataclass
class Block:
    """A run of one kind of text. That of a `call` is JSON, and a `custom` call's is its input."""

    kind: Literal["reasoning", "content", "call", "custom"]
    index: int
    name: str = ""
    id: str = field(default_factory=new_call_id)
    texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.texts)


class ParsedReply:
    def __init__(self, reply: Reply, *, is_streamed: bool) -> None:
        self.blocks: list[Block] = []
        self.reasoning_tokens = 0
        self.is_cut = False
        self._parser = ReplyParser(reply, streams_calls=is_streamed)
        self._custom = reply.tools.custom if reply.tools else frozenset()

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.name]

    def push(self, event: Token | Finished) -> list[tuple[Block, str, bool]]:
        """Each new text, with its block, and whether it is that block's first."""
        was_reasoning = self._parser.is_reasoning
        self.is_cut = isinstance(event, Finished) and event.result.finish_reason == "length"
        parts = self._parser.push(event.text, final=isinstance(event, Finished), is_cut=self.is_cut)
        if isinstance(event, Token) and (was_reasoning or self._parser.is_reasoning):
            self.reasoning_tokens += 1
        return [self._add(part) for part in parts]

    def _add(self, part: Part) -> tuple[Block, str, bool]:
        text, count = part.text, len(self.blocks)
        if part.name in self._custom:
            given = json.loads(text).get("input")
            text = given if isinstance(given, str) else text
            self.blocks.append(Block("custom", count, part.name))
        elif part.kind != "arguments" and (
            part.name or not count or self.blocks[-1].kind != part.kind
        ):
            self.blocks.append(Block(part.kind, count, part.name))
        self.blocks[-1].texts.append(text)
        return self.blocks[-1], text, len(self.blocks) > count


class BlockFormatter(Formatter[F]):
    """For an API whose stream has named events that open, extend and close each block."""

    names_events = True

    def __init__(self, fields: F, backend: Backend, generation: Generation) -> None:
        super().__init__(fields, backend, generation)
        if len(generation.jobs) > 1:
            raise ApiError(400, "this API gives one reply to a request. Leave `n` out.", param="n")
        self.job = generation.jobs[0]
        self.reply = ParsedReply(self.job.request.layout.reply, is_streamed=bool(fields.stream))
        self.result: Result | None = None
        self._has_started = False

    @abstractmethod
    def started(self) -> list[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def extended(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def finished(self, result: Result) -> list[Json]: ...

    def first_chunks(self) -> list[Json]:
        has_started, self._has_started = self._has_started, True
        return [] if has_started else self.started()

    def chunks(self, index: int, event: Token | Finished, position: int) -> list[Json]:
        chunks, blocks = self.first_chunks(), self.reply.blocks
        for block, text, is_new in self.reply.push(event):
            if is_new:
                chunks += self.closed(blocks[block.index - 1]) if block.index else []
                chunks += self.opened(block)
            chunks += [self.extended(block, text)] if text else []
        if isinstance(event, Finished):
            self.result = event.result
            if not blocks:  # Clients take the first block without looking.
                blocks.append(Block("content", 0))
                chunks += self.opened(blocks[0])
            chunks += self.closed(blocks[-1]) + self.finished(event.result)
        return chunks
