"""Reads, writes and finds profiles: lists of the words and phrases that a model over-uses."""

import re
from pathlib import Path

from entropy_sampler.errors import SettingsError
from entropy_sampler.files.paths import config_folder, user_path
from entropy_sampler.files.phrase_lists import parse_phrase_list, phrase_warnings
from entropy_sampler.files.reading import read_settings_file
from entropy_sampler.files.toml_text import parse_toml
from entropy_sampler.terminal import notice
from entropy_sampler.text.profile import Profile

FORMAT_VERSION = 1
MAX_ENTRIES = 100_000
MAX_ENTRY_WORDS = 8
KINDS = ("names", "words", "phrases")
_TOML_KEY = re.compile(r"(?mi)^[^\S\n]*+(version|names|words|phrases)[^\S\n]*+=")
_SHIPPED = Path(__file__).with_name("shipped_profiles") / "smollm3-3b.toml"


def saved_profile_path(model_name: str) -> Path:
    """Where a model's profile is saved. All its quantisations share one."""
    return config_folder() / "profiles" / f"{_slug(model_name)}.toml"


def find_profile(given: str | None, model_name: str) -> Profile:
    """The given file, else the profile saved for this model, else the built-in one."""
    if given:
        return read_profile(user_path(given))
    if (saved := saved_profile_path(model_name)).exists():
        return read_profile(saved)
    if "smollm3" not in _slug(model_name):
        notice(
            f"There is no profile of {model_name}, so that of SmolLM3-3B is used. "
            "`entropy-sampler profile` makes one for this model."
        )
    return read_profile(_SHIPPED)


def read_profile(path: Path) -> Profile:
    """Reads a TOML profile, or a plain list of words and phrases."""
    text = read_settings_file(path)
    if path.suffix.lower() == ".toml" or _TOML_KEY.search(text):
        profile = _parse(text, path)
    else:
        profile = Profile(phrases=tuple(parse_phrase_list(text, str(path)).phrases))
        for warning in phrase_warnings(profile.phrases, str(path)):
            notice(warning)
    if sum(len(getattr(profile, kind)) for kind in KINDS) > MAX_ENTRIES:
        raise SettingsError(f"{path} has more entries than the limit of {MAX_ENTRIES:,}.")
    if not profile.entries:
        raise SettingsError(f"{path} lists no words, names or phrases.")
    if profile.max_words > MAX_ENTRY_WORDS:
        longest = max(profile.entries, key=lambda entry: entry.count(" ")).strip()
        raise SettingsError(
            f"in {path}, {longest[:60]!r} has more than {MAX_ENTRY_WORDS} words. "
            "Give one short phrase per entry."
        )
    return profile


def dump_profile(profile: Profile, description: str) -> str:
    import tomli_w

    lists = {kind: getattr(profile, kind) for kind in KINDS}
    return tomli_w.dumps({"version": FORMAT_VERSION, "description": description, **lists})


def _parse(text: str, path: Path) -> Profile:
    table = parse_toml(text, path)
    if str(version := table.pop("version", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise SettingsError(
            f"{path} has format version {version!r}, and this release reads profiles of version "
            f"{FORMAT_VERSION}. Check that it is a profile, or upgrade entropy-sampler."
        )
    table.pop("description", None)
    for key, value in table.items():
        if key not in KINDS:
            raise SettingsError(f"{path} has the key {key!r}. A profile has: {', '.join(KINDS)}.")
        if not isinstance(value, list) or not all(isinstance(entry, str) for entry in value):
            raise SettingsError(f'in {path}, {key} must be a list of texts, such as ["a", "b"].')
    return Profile(**{kind: tuple(entries) for kind, entries in table.items()})


def _slug(model_name: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", model_name.lower()))[:100] or "model"
