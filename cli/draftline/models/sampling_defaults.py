"""Reads the sampling settings that a GGUF recommends."""

from contextlib import suppress
from typing import Any

from draftline.errors import InputError
from draftline.models.header import Header
from draftline.settings.schema import MODEL_DEFAULTS
from draftline.settings.values import check_layer


def sampling_defaults(header: Header) -> dict[str, Any]:
    """Returns the recommended values by setting name. A value that the option would refuse is left out."""
    found: dict[str, Any] = {}
    for name, key in MODEL_DEFAULTS.items():
        if isinstance(value := header.metadata.get(f"general.sampling.{key}"), int | float):
            # The file's 0.6 is 0.60000002 as a double, and llama.cpp takes a top-k below 0 as "all".
            value = max(value, 0) if name == "top_k" else float(f"{value:.6g}")
            with suppress(InputError):
                found |= check_layer({name: value}, str)
    return found
