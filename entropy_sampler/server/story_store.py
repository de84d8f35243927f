"""Keeps the playground's stories: their records in SQLite, and each current text in a .md file.

A record is a JSON object with an `id`, a `type` and its `story`. The page makes those of the types
`story`, `version` and `bookmark`, which static/story.js describes. A `file` record says which
version the story's file has and what it has been named, and an `erased` one that the story is gone.
"""

import hashlib
import io
import json
import os
import re
import secrets
import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pydantic_core

from entropy_sampler.errors import PromptError, StorageError
from entropy_sampler.files.reading import read_text
from entropy_sampler.files.writing import write_atomically

Record = dict[str, Any]

FORMAT_VERSION = 1
_SCHEMA = (
    "CREATE TABLE store (id TEXT)",
    # `change` counts up, so that a tab can ask for what is new. `tab` made the change.
    "CREATE TABLE records (id TEXT PRIMARY KEY, story TEXT, type TEXT, change INT, tab TEXT, json)",
    "CREATE INDEX by_story ON records (story)",
    "CREATE INDEX by_change ON records (change)",
    # `digest` is that of the file when it was last read or written.
    "CREATE TABLE texts (story TEXT PRIMARY KEY, text TEXT, digest BLOB)",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_NAME_LENGTH = 40
_WORDS_LENGTH = 2000
_END_OF_TEXT = 2**31


@contextmanager
def open_store(folder: Path) -> Iterator["StoryStore"]:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not (path := folder / "stories.sqlite").exists():
            path.touch(0o600)
        with closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as connection:
            connection.execute("PRAGMA secure_delete = ON")
            yield StoryStore(folder, connection)
    except (OSError, sqlite3.Error) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise StorageError(f"the server cannot use its folder of stories: {cause}.") from error


class StoryStore:
    """Call its methods within `transaction`, which also keeps other servers out of the folder."""

    def __init__(self, folder: Path, connection: sqlite3.Connection) -> None:
        self._folder = folder
        self._connection = connection
        self._run = connection.execute
        with self.transaction():
            if (version := self._run("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
                raise StorageError(
                    f"the stories have format version {version}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade entropy-sampler."
                )
            if not version:
                for statement in _SCHEMA:
                    self._run(statement)
                self._run("INSERT INTO store VALUES (?)", [secrets.token_hex(8)])
            self.id: str = self._run("SELECT id FROM store").fetchone()[0]

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._connection:
            self._run("BEGIN IMMEDIATE")
            yield

    @property
    def last_change(self) -> int:
        return int(self._run("SELECT max(change) FROM records").fetchone()[0] or 0)

    def changes(self, since: int, tab: str, loaded: Collection[str]) -> list[Record]:
        """What others than `tab` have changed, with the versions of the `loaded` stories only."""
        rows = self._run(
            "SELECT json FROM records WHERE change > ? AND tab != ? AND "
            "(type != 'version' OR story IN (SELECT value FROM json_each(?))) ORDER BY change",
            [since, tab, json.dumps(list(loaded))],
        )
        return [json.loads(text) for (text,) in rows]

    def records_of(self, story: str) -> list[Record]:
        rows = self._run("SELECT json FROM records WHERE story = ? ORDER BY change", [story])
        return [json.loads(text) for (text,) in rows]

    def put(self, records: Iterable[Record], tab: str = "") -> None:
        for change, record in enumerate(records, self.last_change + 1):
            text = pydantic_core.to_json(record, inf_nan_mode="null").decode()
            row = [record["id"], record["story"], record["type"], change, tab, text]
            self._run("INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?)", row)

    def merge(self, records: Iterable[Record]) -> None:
        """Adds records from a backup or a browser. Each replaces only an older one of its own."""
        for record in records:
            stored = self._get(record["id"])
            is_final = stored.get("type") == "version" and not stored.get("isOpen")
            is_later = _age_order(record) > _age_order(stored) and not is_final
            if is_later or stored.get("type") in (None, "erased"):
                self.put([record])

    def set_text(self, story: str, version: str, text: str) -> None:
        """Takes the text of a version, unless the story has moved on from that."""
        if self._trail(story)[-1:] == [version] and (record := self._get(version)):
            self._run("INSERT OR IGNORE INTO texts (story) VALUES (?)", [story])
            self._run("UPDATE texts SET text = ? WHERE story = ?", [text, story])
            self._update_file_record(story, version=version, time=record.get("time"))

    def erase(self, story: str) -> None:
        """Only for a story that is deleted, and so has no file."""
        if self._get(story).get("isDeleted"):
            self.put([{"type": "erased", "id": story, "story": story}])
            self._run("DELETE FROM records WHERE story = ? AND id != story", [story])
            self._run("DELETE FROM texts WHERE story = ?", [story])

    def sync_file(self, story: str) -> None:
        """Makes a version of what another editor saved, and brings the file up to date.

        A crash may come between any two steps, so this goes only by what it finds.
        """
        if not self._run("SELECT 1 FROM texts WHERE story = ?", [story]).fetchone():
            return
        about = self._get(story)
        path = self._folder / file_name(story, about.get("name", ""))
        names = sorted({*self._get(f"{story}:file").get("names", ()), path.name})
        self._update_file_record(story, name=path.name, names=names)
        text, data = self._read_file(story, path)
        # An editor that had the file open before the story was renamed saves it by the old name.
        for other in (self._folder / name for name in names):
            if other.exists() and not (path.exists() and other.samefile(path)):
                self._commit()
                other.replace(path)
                text, data = self._read_file(story, path)
        if about.get("isDeleted"):
            self._commit()
            path.unlink(missing_ok=True)
            return
        if data is None or not _has_text(data, text):
            with write_atomically(path, private=True) as file:
                file.write(data := text.encode())
        self._run(
            "UPDATE texts SET digest = :digest WHERE story = :story AND digest IS NOT :digest",
            {"digest": _digest(data), "story": story},
        )

    def _commit(self) -> None:
        """For an edit to be stored before the file that has it goes."""
        self._connection.commit()
        self._run("BEGIN IMMEDIATE")

    def _read_file(self, story: str, path: Path) -> tuple[str, bytes | None]:
        """The story's text, with any edit in the file, and the file's bytes if it exists."""
        rows = self._run("SELECT text, digest FROM texts WHERE story = ?", [story])
        (text, digest), data = rows.fetchone(), path.read_bytes() if path.exists() else None
        if data is None or _digest(data) == digest or _has_text(data, text):
            return text, data
        self._add_edit(story, text, edited := read_text(io.BytesIO(data), path.name))
        return edited, data

    def _add_edit(self, story: str, before: str, after: str) -> None:
        file, trail, now = self._get(f"{story}:file"), self._trail(story), int(time.time() * 1000)
        parent = self._get(file["version"])
        head = len(os.path.commonprefix([before, after]))  # noqa: RUF071 - these are not paths
        tail = len(os.path.commonprefix([before[head:][::-1], after[head:][::-1]]))  # noqa: RUF071
        added, removed = after[head : len(after) - tail], before[head : len(before) - tail]
        start = utf16_length(before[:head])
        patch = {"start": start, "end": start + utf16_length(removed), "typed": added}
        if parent.get("isOpen") or parent.get("time") != file["time"]:  # It may have other text.
            patch = {"start": 0, "end": _END_OF_TEXT, "typed": after}
        version: Record = {"type": "version", "id": secrets.token_hex(10), "story": story}
        version |= {"parent": parent["id"], "base": parent["id"], "cause": "edited"}
        version |= {"patches": [{"within": {"text": patch}}], "time": now}
        version |= {"words": (added or removed)[:_WORDS_LENGTH]}
        # A tab follows if its version is on the trail, so one that has typed more stays put.
        version["hasDiverged"] = trail[-1:] != [parent["id"]]
        trail = [*([] if version["hasDiverged"] else trail[-49:]), version["id"]]
        self.put([version, self._get(f"{story}:bookmark") | {"trail": trail, "time": now}])
        self.set_text(story, version["id"], after)

    def _update_file_record(self, story: str, **fields: object) -> None:
        stored = self._get(f"{story}:file")
        record = stored | {"type": "file", "id": f"{story}:file", "story": story} | fields
        if record != stored:
            self.put([record])

    def _trail(self, story: str) -> list[str]:
        return list(self._get(f"{story}:bookmark").get("trail", ()))

    def _get(self, record_id: str) -> Record:
        row = self._run("SELECT json FROM records WHERE id = ?", [record_id]).fetchone()
        return json.loads(row[0]) if row else {}


def file_name(story: str, name: str) -> str:
    """Letters, digits and hyphens only, so it is a plain name on any system."""
    words = "-".join(re.findall(r"\w+", name))[:_NAME_LENGTH] or "story"
    return f"{words}-{hashlib.sha256(story.encode()).hexdigest()[:8]}.md"


def utf16_length(text: str) -> int:
    """The length as the page counts it."""
    return len(text.encode("utf-16-le")) // 2


def _has_text(data: bytes, text: str) -> bool:
    """An editor's own encoding and line endings stay until the text changes."""
    try:
        return data == text.encode() or read_text(io.BytesIO(data), "") == text
    except PromptError:
        return False


def _age_order(record: Record) -> tuple[float, bool]:
    return record.get("time") or 0, not record.get("isOpen")


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
