"""A run's SQLite database. Each sample, score and verdict is committed as it arrives."""

import dataclasses
import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from entropy_sampler.config.presets import migrate_settings
from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import SettingsError, TuningError
from entropy_sampler.files.prompts import Prompt
from entropy_sampler.tuning.prompts import split_halves

FORMAT_VERSION = 1
FILE_NAME = "run.sqlite"
_APPLICATION_ID = 0x456E5475
_LOCK_NAME = ".lock"
_FIRST_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_FIRST_DEFAULT_FILE = "SmolLM2-360M-Instruct-Q8_0.gguf"
_SCHEMA = f"""
BEGIN;
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE settings (id INTEGER PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE samples (
    settings INTEGER, prompt INTEGER, repeat INTEGER, seed INTEGER, text TEXT, tokens INTEGER,
    finish_reason TEXT, rows INTEGER, gated_steps INTEGER, seconds REAL,
    PRIMARY KEY (settings, prompt, repeat));
CREATE TABLE scores (
    scorer TEXT, settings INTEGER, prompt INTEGER, repeat INTEGER, logprob REAL, tokens INTEGER,
    PRIMARY KEY (scorer, settings, prompt, repeat));
CREATE TABLE verdicts (judge TEXT, question TEXT, reply TEXT, PRIMARY KEY (judge, question));
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class ModelIdentity(TypedDict):
    name: str
    fingerprint: str


class Key(NamedTuple):
    """Identifies a sample by its settings id, prompt index and repeat."""

    settings: int
    prompt: int
    repeat: int


@dataclass(frozen=True, slots=True)
class Sample:
    key: Key
    seed: int
    text: str
    tokens: int
    finish_reason: str
    rows: int
    gated_steps: int
    seconds: float


class Score(NamedTuple):
    logprob: float
    tokens: int


class Store:
    def __init__(self, folder: Path, database: sqlite3.Connection) -> None:
        self.folder = folder
        self._database = database

    def fact(self, name: str) -> Any:
        """A JSON value from the run's metadata, or None."""
        row = self._database.execute("SELECT value FROM facts WHERE name = ?", [name]).fetchone()
        return row and json.loads(row[0])

    def set_fact(self, name: str, value: object) -> None:
        self._database.execute("REPLACE INTO facts VALUES (?, ?)", [name, json.dumps(value)])

    def prompts(self) -> list[Prompt]:
        listed = self.fact("prompts") or []
        for entry in listed:
            entry.update(answers=tuple(entry["answers"]), history=tuple(entry.get("history", ())))
        return [Prompt(**entry) for entry in listed]

    def halves(self) -> list[list[int]]:
        """The prompts to choose on and to report on. Older runs split them without shuffling."""
        return self.fact("halves") or split_halves(self.prompts(), shuffle=False)

    def pin_inputs(self, model: ModelIdentity, prompts: Sequence[Prompt]) -> None:
        """Records the run's model and prompts, and refuses a change once it has samples."""
        if not self._database.execute("SELECT 1 FROM samples LIMIT 1").fetchone():
            self.set_fact("model", model)
            self.set_fact("scout", None)
            self.set_fact("prompts", [dataclasses.asdict(prompt) for prompt in prompts])
            self.set_fact("halves", split_halves(prompts))
        elif (stored := self.fact("model"))["fingerprint"] != model["fingerprint"]:
            raise TuningError(
                f"{self.folder} was made with another model ({stored['name']}). "
                "Use that model, or another --out."
            )
        elif self.fact("scout"):
            raise TuningError(
                f"{self.folder} was made with a scout model, which this release cannot run. "
                "Read it with --report-only, and use another --out for new samples."
            )
        elif difference := set(self.prompts()) ^ set(prompts):
            raise TuningError(
                f"{self.folder} was made with other prompts: {min(difference).text[:60]!r} "
                "differs. Use the same prompts, or another --out."
            )

    def pin(self, name: str, value: str, flag: str) -> None:
        """Records a value that the samples depend on, and refuses a change once there are any."""
        stored = self.fact(name)
        if stored not in (None, value) and self.keys():
            raise TuningError(
                f"{self.folder} was made with another {flag}. Use the same one, or another --out."
            )
        self.set_fact(name, value)

    def predates(self, setting: str) -> bool:
        """Whether the run was begun by a release that did not have this setting."""
        first = self._database.execute("SELECT json FROM settings ORDER BY id").fetchone()
        return first is not None and setting not in json.loads(first[0])

    def default_model(self) -> str | None:
        """The first release's default model, if this run was made with it."""
        is_old_model = (self.fact("model") or {}).get("name") == _FIRST_DEFAULT_FILE
        return _FIRST_DEFAULT_MODEL if is_old_model else None

    def settings_ids(self, wanted: Sequence[Settings]) -> list[int]:
        """An id for each of `wanted`. Equal settings share an id, across grids and families."""
        known = {
            _dump_settings(self._load_settings(json.loads(text))): number
            for number, text in self._database.execute("SELECT id, json FROM settings")
        }
        texts = [_dump_settings(settings) for settings in wanted]
        with self.transaction():
            for text in texts:
                if text not in known:
                    added = self._database.execute("INSERT INTO settings VALUES (NULL, ?)", [text])
                    known[text] = added.lastrowid
        return [known[text] for text in texts]

    def settings(self, number: int) -> Settings:
        found = self._database.execute("SELECT json FROM settings WHERE id = ?", [number])
        return self._load_settings(json.loads(found.fetchone()[0]))

    def _load_settings(self, values: dict[str, Any]) -> Settings:
        """Settings that were added after the run began are turned off."""
        try:
            return Settings().updated(migrate_settings(values, 1))
        except SettingsError as error:
            raise TuningError(
                f"{self.folder} holds settings that this release cannot read ({error}) "
                "Upgrade entropy-sampler."
            ) from error

    def add_sample(self, sample: Sample) -> None:
        """Does nothing if the key already has a sample."""
        values = [*sample.key, *dataclasses.astuple(sample)[1:]]
        self._database.execute("INSERT OR IGNORE INTO samples VALUES (?,?,?,?,?,?,?,?,?,?)", values)

    def keys(self) -> set[Key]:
        rows = self._database.execute("SELECT settings, prompt, repeat FROM samples")
        return set(map(Key._make, rows))

    def samples(self) -> dict[Key, Sample]:
        rows = self._database.execute("SELECT * FROM samples")
        return {(key := Key(*row[:3])): Sample(key, *row[3:]) for row in rows}

    def add_score(self, scorer: str, key: Key, score: Score) -> None:
        values = [scorer, *key, *score]
        self._database.execute("INSERT OR IGNORE INTO scores VALUES (?,?,?,?,?,?)", values)

    def scores(self, scorer: str) -> dict[Key, Score]:
        rows = self._database.execute("SELECT * FROM scores WHERE scorer = ?", [scorer])
        return {Key(*row[1:4]): Score(*row[4:]) for row in rows}

    def add_verdict(self, judge: str, question: str, reply: str) -> None:
        self._database.execute("REPLACE INTO verdicts VALUES (?,?,?)", [judge, question, reply])

    def judges(self) -> list[str]:
        return [name for (name,) in self._database.execute("SELECT DISTINCT judge FROM verdicts")]

    def verdicts(self, judge: str) -> dict[str, str]:
        query = "SELECT question, reply FROM verdicts WHERE judge = ?"
        return dict(self._database.execute(query, [judge]))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._database.execute("BEGIN")
        with self._database:
            yield


def _dump_settings(settings: Settings) -> str:
    return json.dumps(dataclasses.asdict(settings), sort_keys=True)


@contextmanager
def open_store(folder: Path, *, create: bool = True) -> Iterator[Store]:
    """Locks the folder against other processes."""
    from filelock import FileLock, Timeout

    path = folder / FILE_NAME
    if folder.exists() and not folder.is_dir():
        raise TuningError(f"{folder} is a file. Give a folder as --out.")
    if not path.exists():
        if not create:
            raise TuningError(f"there is no run in {folder}. Give its folder as --out.")
        if any(not entry.name.startswith(".") for entry in folder.glob("*")):
            raise TuningError(f"{folder} holds other files, and no run. Give an empty --out.")
        folder.mkdir(parents=True, exist_ok=True)
    try:
        with ExitStack() as stack:
            stack.enter_context(FileLock(folder / _LOCK_NAME, blocking=False))
            database = stack.enter_context(closing(sqlite3.connect(path, isolation_level=None)))
            _check_format(database, path)
            yield Store(folder, database)
    except Timeout:
        raise TuningError(f"another process is using {folder}. Wait, or stop it.") from None
    except sqlite3.DatabaseError as error:
        raise TuningError(f"cannot use {path}: {error}.") from error


def _check_format(database: sqlite3.Connection, path: Path) -> None:
    (application,) = database.execute("PRAGMA application_id").fetchone()
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
        database.executescript(_SCHEMA)
    elif application != _APPLICATION_ID:
        raise TuningError(f"{path} is not a tuning run. Give another --out.")
    elif version != FORMAT_VERSION:
        raise TuningError(
            f"{path} has format version {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade entropy-sampler."
        )
