"""Finds the tokenizer that `--tokenizer` names."""

import os
import re

from elastic_gpt import storage
from elastic_gpt.errors import UserError, warn
from elastic_gpt.tokenizer.base import Tokenizer

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_PROBE = "A  b\né ж 日 🙂"


def load_tokenizer(name: str) -> Tokenizer:
    """From a `tokenizer.json`, a folder with one (a data set or a run), or a model on the Hub."""
    data = _read(name)
    if data is None:
        data = _read_from_hub(name)
    try:
        tokenizer = Tokenizer.from_json(data)
        restored = tokenizer.decode(tokenizer.encode(_PROBE))
    except UserError as error:
        raise UserError(f"--tokenizer {storage.redact(name)}: {error}") from None
    if restored != _PROBE:
        warn(f"this tokenizer changes text: {_PROBE!r} comes back as {restored!r}")
    return tokenizer


def _read(url: str) -> bytes | None:
    folder = storage.Folder(url)
    if (path := folder.local_path) and path.is_file():
        folder, name = storage.Folder(path.parent), path.name
    elif "://" in url and url.lower().endswith(".json"):
        parent, _, name = url.rpartition("/")
        folder = storage.Folder(parent)
    else:
        name = "tokenizer.json"
    try:
        return folder.read(name)
    except FileNotFoundError:
        return None


def _read_from_hub(name: str) -> bytes:
    fix = "name a tokenizer.json, a folder that has one, or a model such as openai-community/gpt2"
    is_path = name.endswith(".json") or os.path.isdir(name.partition("/")[0])
    if is_path or not _HUB_NAME.fullmatch(name):
        raise UserError(f"there is no tokenizer at {storage.redact(name)}; {fix}")
    from huggingface_hub import hf_hub_download  # comes with tokenizers

    try:
        with open(hf_hub_download(name, "tokenizer.json"), "rb") as file:
            return file.read()
    except Exception as error:  # its exceptions follow its HTTP library, which has changed
        cause = storage.redact(str(error).strip().partition("\n")[0])
        raise UserError(
            f"{name} is no file, and the Hub did not supply it ({cause}); {fix}"
        ) from None
