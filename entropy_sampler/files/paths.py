"""User-supplied paths, and the folders for the user's presets, profiles and stories."""

import os
from pathlib import Path

CONFIG_VARIABLE = "ENTROPY_SAMPLER_CONFIG"


def user_path(text: str | os.PathLike[str]) -> Path:
    """Expands `~`. `Path.expanduser` would raise on `~nobody`."""
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111


def config_folder() -> Path:
    if folder := os.environ.get(CONFIG_VARIABLE):
        return user_path(folder)
    import platformdirs

    return platformdirs.user_config_path("entropy-sampler", appauthor=False)


def data_folder() -> Path:
    """Apart from the config folder, since people publish that with their dotfiles."""
    import platformdirs

    return platformdirs.user_data_path("entropy-sampler", appauthor=False)
