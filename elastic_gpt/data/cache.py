"""The folder on this machine for downloads and for copies of remote data sets."""

import os
from pathlib import Path

from elastic_gpt.errors import UserError


def cache_folder(*names: str) -> Path:
    """A folder in the cache, made if need be. Everything in the cache can be fetched again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "elastic-gpt"
    folder = Path(os.environ.get("ELASTIC_GPT_CACHE") or default).expanduser().joinpath(*names)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot make the cache folder {folder}: {error.strerror}; "
            "set ELASTIC_GPT_CACHE to a folder that you can write to"
        ) from None
    return folder.absolute()
