"""TinyStories (Eldan and Li, arXiv:2305.07759; CDLA-Sharing-1.0), from the Hugging Face Hub."""

from __future__ import annotations

import os
from pathlib import Path

from elastic_gpt.data.download import RemoteFile, download
from elastic_gpt.data.plain_text import SEPARATOR
from elastic_gpt.data.progress import Progress, no_progress
from elastic_gpt.machine import cache_folder
from elastic_gpt.storage import Folder

REPOSITORY = "roneneldan/TinyStories"
REVISION = "f54c09fd23315a6f9c86f9dc80f725de7d8f9c64"
TRAIN = "TinyStoriesV2-GPT4-train.txt"
VALID = "TinyStoriesV2-GPT4-valid.txt"
SIZE_AND_SHA256 = {
    TRAIN: (2_227_753_162, "6418d412de72888f52b5142c761ac21a582f7d1166f0bfbdb5f03ccfdec90443"),
    VALID: (22_502_601, "6874bae9a4c1a4e7edcf0e53b86c17817e9cf881fc75ff2368da457b80c0585d"),
}
SAMPLE_BYTES = 80_000_000


def fetch_validation(progress: Progress = no_progress) -> Path:
    """The validation file, from the cache if it is there."""
    return download(_remote(VALID), cache_folder("tinystories") / VALID, progress)


def fetch_training(progress: Progress = no_progress, *, full: bool = False) -> Path:
    """The training file, or the whole stories in its first `SAMPLE_BYTES`."""
    folder = cache_folder("tinystories")
    if full:
        return download(_remote(TRAIN), folder / TRAIN, progress)
    sample = folder / f"first-{SAMPLE_BYTES}-{TRAIN}"
    if not sample.exists():
        start = download(_remote(TRAIN), sample.with_suffix(".cut"), progress, first=SAMPLE_BYTES)
        Folder(folder).publish(sample.name, start.read_bytes().rpartition(SEPARATOR)[0])
    return sample


def _remote(name: str) -> RemoteFile:
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    url = f"{endpoint}/datasets/{REPOSITORY}/resolve/{REVISION}/{name}"
    return RemoteFile(url, *SIZE_AND_SHA256[name])
