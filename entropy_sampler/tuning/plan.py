"""Lists the samples that a sweep needs. The store may hold more, from earlier grids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import TuningError
from entropy_sampler.files.prompts import Prompt
from entropy_sampler.text.profile import Profile
from entropy_sampler.tuning.grid import GRID, LOOK_AHEAD, Configuration, family_of
from entropy_sampler.tuning.store import Key, Store


@dataclass(frozen=True, slots=True)
class Plan:
    configurations: Sequence[Configuration]
    settings_ids: Sequence[int]
    """The store's id for each configuration's settings."""
    prompts: Sequence[Prompt]
    halves: Sequence[Sequence[int]]
    """The prompts to choose on, and those to report on."""
    seeds: int
    scored_seeds: int
    scorer: str
    scorer_fingerprint: str
    slop_list: Profile | None = None
    is_slop_list_avoided: bool = False
    """Whether `slop_list` is the same profile that `profile_strength` avoids."""

    @property
    def family(self) -> str:
        """The user's family, which the rivals are compared with."""
        families = {each.family for each in self.configurations}
        return LOOK_AHEAD if LOOK_AHEAD in families else GRID

    def slop_list_for(self, settings: Settings) -> Profile | None:
        """None if these settings avoid the list, because their score would then be meaningless."""
        return None if self.is_slop_list_avoided and settings.profile_strength else self.slop_list

    def keys_to_generate(self) -> list[Key]:
        """Grouped by prompt, so that samples share a prefill and prompts finish one by one."""
        numbers = list(dict.fromkeys(self.settings_ids))
        return [
            Key(number, prompt, repeat)
            for prompt in range(len(self.prompts))
            for repeat in range(self.seeds)
            for number in numbers
        ]

    def keys_to_score(self) -> list[Key]:
        wanted = (key for key in self.keys_to_generate() if key.repeat < self.scored_seeds)
        return [key for key in wanted if not self.prompts[key.prompt].answers]

    def save(self, store: Store) -> None:
        listed = [
            {"family": each.family, "point": each.point, "settings": number}
            for each, number in zip(self.configurations, self.settings_ids, strict=True)
        ]
        scorer = {"name": self.scorer, "fingerprint": self.scorer_fingerprint}
        seeds = {"seeds": self.seeds, "scored_seeds": self.scored_seeds}
        entries = self.slop_list.entries if self.slop_list else []
        slop = {"entries": entries, "is_avoided": self.is_slop_list_avoided}
        store.set_fact("plan", {"configurations": listed, "scorer": scorer, "slop": slop, **seeds})


def load_plan(store: Store) -> Plan:
    """The plan of the last sweep in this folder."""
    if not (saved := store.fact("plan")):
        raise TuningError(f"no sweep has started in {store.folder}.")
    listed, slop = saved["configurations"], saved.get("slop", {})
    return Plan(
        [_configuration(store, **each) for each in listed],
        [c["settings"] for c in listed],
        store.prompts(),
        store.halves(),
        saved["seeds"],
        saved["scored_seeds"],
        saved["scorer"]["name"],
        saved["scorer"]["fingerprint"],
        Profile(phrases=tuple(slop["entries"])) if slop.get("entries") else None,
        slop.get("is_avoided", False),
    )


def _configuration(
    store: Store, family: str, point: dict[str, Any], settings: int
) -> Configuration:
    """Older runs stored a whole grid as `look-ahead`, if any point in it looked ahead."""
    values = store.settings(settings)
    return Configuration(family_of(values) if family == LOOK_AHEAD else family, point, values)
