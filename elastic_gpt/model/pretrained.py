"""Weights to start a new run from: another run's, an export's, or a Hugging Face GPT-2's."""

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from elastic_gpt import hub
from elastic_gpt.config import ModelConfig
from elastic_gpt.errors import StorageError, UserError
from elastic_gpt.model.architectures import architecture_of, to_our_config
from elastic_gpt.model.gpt import GPT
from elastic_gpt.model.source import Source, split_snapshot_url
from elastic_gpt.run.folder import Run
from elastic_gpt.storage import Folder, redact
from elastic_gpt.tokenizer import Tokenizer

Tensors = Iterator[tuple[str, Tensor]]


@dataclass(frozen=True)
class Pretrained:
    config: ModelConfig
    vocab_size: int
    full_context: int  # the source's own
    _read: Callable[[], Tensors]

    def weights(self) -> Tensors:
        """In fp32, under our names. No weight is read or downloaded before this is called."""
        # The context may be shorter than the source's, whose vocabulary may have been padded.
        rows = {"positions": self.config.context, "embedding": self.vocab_size}
        rows["head"] = self.vocab_size
        for name, tensor in self._read():
            yield name, tensor[: rows.get(name)].float()


def load_pretrained(
    source: str, tokenizer_json: bytes, *, dropout: float, context: int
) -> Pretrained:
    """The source's shape with the given dropout and context, for data with the given tokenizer.

    Learned positions end where the source's do, so they may shorten the context.
    """
    checkpoint = _open(source)
    ours, theirs = Tokenizer.from_json(tokenizer_json), checkpoint.tokenizer()
    if _what_decides_ids(ours) != _what_decides_ids(theirs):
        raise UserError(
            f"the data's tokenizer is not that of {redact(source)}, so its ids mean other text; "
            f"prepare the data with `elastic-gpt prepare --tokenizer {checkpoint.tokenizer_name}`"
        )
    if ours.vocab_size > checkpoint.vocab_size:
        raise UserError(
            f"cannot start from {redact(source)}: its tokenizer has {ours.vocab_size:,} ids with "
            f"end of text, but its embedding has only {checkpoint.vocab_size:,} rows"
        )
    if checkpoint.config.positions == "learned":
        context = min(context, checkpoint.config.context)
    config = dataclasses.replace(checkpoint.config, dropout=dropout, context=context)
    return Pretrained(config, ours.vocab_size, checkpoint.config.context, checkpoint.tensors)


class _RunCheckpoint:
    def __init__(self, url: str) -> None:
        self._source = Source.open(url)
        self.config = self._source.run.description.config.model
        self.vocab_size = self._source.run.description.vocab_size
        self.tokenizer_name = f"{self._source.run}/tokenizer.json"

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_json(self._source.run.tokenizer_json())

    def tensors(self) -> Tensors:
        # All at once, since falling back to another snapshot is impossible after the first tensor.
        _, weights = self._source.read()
        for name in list(weights):
            yield name, torch.from_numpy(weights.pop(name))


class _TransformersCheckpoint:
    """A model in transformers' layout, in a folder or else on the Hub."""

    def __init__(self, name: str, folder: Folder | None) -> None:
        self._name, self._folder = name, folder
        self.tokenizer_name = name if folder is None else f"{folder}/tokenizer.json"
        with self._file("config.json") as path:
            try:
                settings = json.loads(path.read_bytes())
                self.vocab_size = int(settings["vocab_size"])
            except (ValueError, KeyError, TypeError):
                raise UserError(f"{name}/config.json does not describe a language model") from None
        self.config = to_our_config(settings, name)

    def tokenizer(self) -> Tokenizer:
        with self._file("tokenizer.json") as path:
            return Tokenizer.from_json(path.read_bytes())

    def tensors(self) -> Tensors:
        with self._file("model.safetensors") as path:
            try:
                with safetensors.safe_open(path, "pt") as file:
                    yield from self._translated(file)
            except (safetensors.SafetensorError, RuntimeError) as error:
                raise UserError(f"cannot use {self._name}/model.safetensors: {error}") from None

    def _translated(self, file: Any) -> Tensors:
        architecture = architecture_of(self.config)
        headless = architecture.tensor_name("embedding") in set(file.keys())
        # Our layers leave their memory untouched, so this model takes none.
        for name, expected in GPT(self.config, self.vocab_size).named_parameters():
            key = ("" if headless else architecture.prefix) + architecture.tensor_name(name)
            tensor = architecture.to_ours(name, file.get_tensor(key), self.config.heads)
            if tensor.shape != expected.shape:
                raise UserError(f"{key} in {self._name} does not have the shape in its config.json")
            yield name, tensor

    @contextlib.contextmanager
    def _file(self, name: str) -> Iterator[Path]:
        if self._folder is None:
            yield _download_from_hub(self._name, name)
        elif self._folder.local_path:
            yield self._folder.local_path / name
        else:
            with tempfile.TemporaryDirectory() as scratch:
                self._folder.download(name, Path(scratch, name))
                yield Path(scratch, name)


def _open(source: str) -> _RunCheckpoint | _TransformersCheckpoint:
    folder = Folder(source)
    if Run(split_snapshot_url(source)[0]).read_description():
        return _RunCheckpoint(source)
    if "config.json" in (names := folder.names()):
        if missing := {"tokenizer.json", "model.safetensors"}.difference(names):
            raise UserError(f"cannot start from {folder}: it has no {min(missing)}")
        return _TransformersCheckpoint(str(folder), folder)
    if hub.may_name_a_model(source):
        return _TransformersCheckpoint(source, None)
    raise UserError(f"--init-from: there is no run and no exported model at {folder}")


def _download_from_hub(model: str, name: str) -> Path:
    try:
        return hub.download(model, name)
    except StorageError as error:
        raise UserError(f"--init-from {model} is not a folder here, and {error}") from None


def _what_decides_ids(tokenizer: Tokenizer) -> object:
    """Two files can differ in spelling and in the parts that we never run, and encode alike."""
    import tokenizers

    document = json.loads(tokenizers.Tokenizer.from_str(tokenizer.to_json().decode()).to_str())
    for affix in ("continuing_subword_prefix", "end_of_word_suffix"):
        document["model"][affix] = document["model"].get(affix) or None
    if document["pre_tokenizer"]:
        document["pre_tokenizer"].pop("trim_offsets", None)
    added = {token["id"]: token["content"] for token in document["added_tokens"]}
    return document["model"], document["normalizer"], document["pre_tokenizer"], added
