"""Rewrites the tables in the docs that follow from declarations."""

import dataclasses
import json
import re
from pathlib import Path

from entropy_sampler.config.declared import Declared, describe_range, flag_names
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.presets import BUILT_IN
from entropy_sampler.config.settings import Settings
from entropy_sampler.server.options import ServerOptions
from entropy_sampler.tuning.grid import RIVALS
from entropy_sampler.tuning.measures import MEASURES
from entropy_sampler.tuning.options import TuneOptions

PAGE = Path(__file__).parents[1] / "docs/reference.md"


def declared_table(declared: type[Declared]) -> list[str]:
    rows = ["| Name | Flag | Default | Range | Meaning |", "|---|---|---|---|---|"]
    for field in dataclasses.fields(declared):
        names = flag_names(field)
        names += (f"{names[0]}-file",) * field.metadata["from_file"]
        names += (f"--no-{names[0][2:]}",) * (field.default is True)
        flags = ", ".join(f"`{flag}`" for flag in names)
        default = getattr(declared(), field.name)
        shown = "" if default in (None, "", (), {}) else f"`{json.dumps(default)}`"
        cells = [f"`{field.name}`", flags, shown, describe_range(field)]
        rows.append(f"| {' | '.join(cells)} | {field.metadata['description']} |")
    return rows


def preset_table() -> list[str]:
    rows = ["| Preset | Differs from the defaults in |", "|---|---|"]
    for name, values in BUILT_IN.items():
        changes = [f"`{k}` {v}" for k, v in values.items() if v != getattr(Settings(), k)]
        rows.append(f"| `{name}` | {', '.join(changes) or 'nothing'} |")
    return rows


def rival_table() -> list[str]:
    rows = ["| Rival | Ranges |", "|---|---|"]
    for name, ranges in RIVALS.items():
        spans = (f"`{setting}` {low:g} to {high:g}" for setting, (low, high) in ranges.items())
        rows.append(f"| `{name}` | {', '.join(spans)} |")
    return rows


def measure_table() -> list[str]:
    rows = [f"| `{name}` | {measure.meaning} |" for name, measure in MEASURES.items()]
    return ["| Measure | Meaning |", "|---|---|", *rows]


def updated(page: str) -> str:
    tables = {
        "settings": declared_table(Settings),
        "options": declared_table(LoadOptions),
        "server": declared_table(ServerOptions),
        "tuning": declared_table(TuneOptions),
        "presets": preset_table(),
        "measures": measure_table(),
        "rivals": rival_table(),
    }
    return re.sub(
        r"(<!-- table: (\w+) -->\n)(\|.*\n)*",
        lambda match: match[1] + "".join(f"{row}\n" for row in tables[match[2]]),
        page,
    )


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text("utf-8")), "utf-8")
