"""Says where draftline keeps its files. The `XDG_*_HOME` variables are honoured."""

from pathlib import Path

import platformdirs


def cache(name: str) -> Path:
    """A folder for things that can be made again. It may not exist yet."""
    return platformdirs.user_cache_path("draftline", appauthor=False) / name


def data(name: str) -> Path:
    """A place for what the user has written. It may not exist yet."""
    return platformdirs.user_data_path("draftline", appauthor=False) / name


def personal_profiles() -> Path:
    return platformdirs.user_config_path("draftline", appauthor=False) / "profiles"


def bundled_profiles() -> Path:
    """Returns the folder of built-in profiles: at the top of a checkout, or inside an installed package."""
    package = Path(__file__).resolve().parents[1]
    packaged = package / "profiles"
    return packaged if packaged.is_dir() else package.parents[1] / "profiles"
