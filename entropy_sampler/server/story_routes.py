"""The playground's routes for stories and for the writer's files."""

from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Base64Bytes, ConfigDict, Field

from entropy_sampler.errors import PromptError, StorageError
from entropy_sampler.files.lorebooks import notes_from
from entropy_sampler.files.manuscripts import chapter_names, join_chapters, manuscript_text
from entropy_sampler.files.word import write_docx
from entropy_sampler.server.bodies import Body, read_body, run_in_thread
from entropy_sampler.server.encoding import Json, encode
from entropy_sampler.server.errors import ApiError
from entropy_sampler.server.guards import story_owner
from entropy_sampler.server.responses import backend_of
from entropy_sampler.server.story_store import StoryStore, open_store

router = APIRouter(include_in_schema=False)

_LIMIT_FACTOR = 8  # These bodies hold whole books.
_ID_SUFFIXES = (":bookmark", ":file")  # With a story's id, they name its other records.
_Id = Annotated[str, Field(max_length=200)]


class _Record(Body):
    model_config = ConfigDict(extra="allow")

    type: Literal["story", "version", "bookmark"]
    id: _Id
    story: _Id
    time: int | float | None = None
    name: str = ""
    trail: list[_Id] = Field([], fail_fast=True)

    def checked(self) -> Json:
        ids = {"story": self.story, "bookmark": f"{self.story}:bookmark"}
        is_taken = self.id == self.story or self.id.endswith(_ID_SUFFIXES)
        is_right = self.id == ids[self.type] if self.type in ids else not is_taken
        if not is_right or self.story.endswith(_ID_SUFFIXES):
            raise ApiError(400, f"a record of type {self.type} has the wrong id.", param="records")
        return self.model_dump(exclude_unset=True)


class _Text(Body):
    story: _Id
    version: _Id
    text: str


class _Sync(Body):
    store: str = ""
    """The id of the store that the tab has been using, if any."""
    tab: str = Field(min_length=1, max_length=200)
    since: int = Field(0, ge=0, lt=2**53)
    loaded: list[_Id] = Field([], fail_fast=True)
    watched: _Id | None = None
    """The story that the tab shows. Its file is checked for changes."""
    records: list[_Record] = Field([], fail_fast=True)
    merged: list[_Record] = Field([], fail_fast=True)
    text: _Text | None = None
    load: _Id | None = None
    erase: _Id | None = None


class _File(Body):
    name: str = Field(max_length=1000)
    data: Base64Bytes


class _Files(Body):
    files: list[_File] = Field(min_length=1, fail_fast=True)
    kind: Literal["text", "folder", "notes"]


class _Export(Body):
    text: str


@router.post("/playground/stories")
async def stories(request: Request) -> Response:
    """Saves a tab's changes, and returns those that were made elsewhere."""
    folder = backend_of(request).options.stories_folder / story_owner(request)
    fields = await read_body(request, _Sync, _LIMIT_FACTOR)
    reply = await run_in_thread(request, lambda: encode(_sync(folder, fields)))
    return Response(reply, media_type="application/json", headers={"Cache-Control": "no-store"})


@router.post("/playground/read")
async def read(request: Request) -> Json:
    fields = await read_body(request, _Files, _LIMIT_FACTOR)
    return await run_in_thread(request, lambda: _read(fields))


@router.post("/playground/docx")
async def export(request: Request) -> Response:
    fields = await read_body(request, _Export)
    data = await run_in_thread(request, lambda: write_docx(fields.text))
    return Response(data, media_type="application/octet-stream")


def _sync(folder: Path, fields: _Sync) -> Json:
    records, merged = ([each.checked() for each in got] for got in (fields.records, fields.merged))
    with open_store(folder) as store:
        if fields.store not in ("", store.id):
            raise ApiError(409, "the server now has another folder of stories, or another key's.")
        with store.transaction():
            changes = store.changes(fields.since, fields.tab, fields.loaded)
            seen = store.last_change
            store.put(records, fields.tab)
            store.merge(merged)
        # An edit to a file is made on the text that it had, so look before taking the new text.
        touched = {each["story"] for each in (*records, *merged) if each["type"] == "story"}
        text = fields.text
        named = (fields.watched, fields.load, fields.erase, text.story if text else None)
        problems = {story: _sync_file(store, story) for story in {*touched, *filter(None, named)}}
        if text and not problems[text.story]:
            with store.transaction():
                store.set_text(text.story, text.version, text.text)
            problems[text.story] = _sync_file(store, text.story)
        with store.transaction():
            if fields.erase:
                store.erase(fields.erase)
            reply: dict[str, Any] = {"store": store.id, "since": store.last_change}
            reply |= {"before": changes, "after": store.changes(seen, fields.tab, fields.loaded)}
            reply["loaded"] = store.records_of(fields.load) if fields.load else []
    return reply | {"problem": " ".join(filter(None, problems.values()))}


def _sync_file(store: StoryStore, story: str) -> str:
    """Returns why it failed, if it did. The story itself is saved even so."""
    try:
        with store.transaction():
            store.sync_file(story)
    except (PromptError, StorageError) as error:
        return str(error)
    except OSError as error:
        return f"{error.strerror}."
    return ""


def _read(fields: _Files) -> Json:
    first = fields.files[0]
    if fields.kind == "notes":
        return notes_from(first.data, first.name)._asdict()
    data = {file.name: file.data for file in fields.files}
    names = chapter_names(data, "the folder") if fields.kind == "folder" else [first.name]
    return {"text": join_chapters(manuscript_text(data[n], n) for n in names), "names": names}
