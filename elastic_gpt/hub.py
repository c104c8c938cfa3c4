"""Files of models on the Hugging Face Hub, for flags that take a path or a model's name."""

import re
from pathlib import Path

from elastic_gpt.errors import StorageError
from elastic_gpt.storage import first_line

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def may_name_a_model(text: str) -> bool:
    """Where there is a folder `runs`, `runs/olb` is a slip, and no business of the Hub's."""
    is_path = text.endswith(".json") or Path(text.partition("/")[0]).exists()
    return bool(_NAME.fullmatch(text)) and not is_path


def download(model: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, name))
    except Exception as error:  # which ones depends on the HTTP client of the library's version
        raise StorageError(
            f"the Hugging Face Hub did not supply its {name} ({first_line(error)})"
        ) from None
