"""From sources to a data set: hold out, learn a tokenizer, encode, commit."""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from elastic_gpt.data.batches import Batch
from elastic_gpt.data.files import File, find_files
from elastic_gpt.data.holdout import Labelled, plan_holdout
from elastic_gpt.data.manifest import Manifest, Split, sha256
from elastic_gpt.data.output import Output
from elastic_gpt.data.progress import Progress, no_progress
from elastic_gpt.data.shards import ShardWriter
from elastic_gpt.data.sources import Corpus
from elastic_gpt.errors import UserError, warn
from elastic_gpt.tokenizer import BytePairTokenizer, Tokenizer

VOCAB_SIZE = 8192
LEARN_BYTES = 80_000_000


def prepare(
    sources: Sequence[str],
    out: str,
    *,
    valid: Sequence[str] = (),
    vocab_size: int = VOCAB_SIZE,
    tokenizer: Tokenizer | None = None,
    learn_bytes: int = LEARN_BYTES,
    field: str = "text",
    encoding: str | None = None,
    threads: int | None = None,
    progress: Progress = no_progress,
) -> Manifest:
    """Write a data set to `out`, which may already hold the same one but no other.

    Unless a `tokenizer` is given, one is learned from the first `learn_bytes` of training text.
    """
    output = Output(out)
    valid_files = find_files(valid)
    train_files = _without(find_files(sources), valid_files, output)
    read = _splitter(Corpus(train_files, field, encoding), Corpus(valid_files, field, encoding))

    if tokenizer is None:
        sample = _sample(read(no_progress), learn_bytes, progress)
        tokenizer = BytePairTokenizer.learn(sample, vocab_size, threads)
    tokenizer_json = tokenizer.to_json()
    output.check_tokenizer(tokenizer_json)

    with output.staging() as staging:
        splits, valid_characters = _write(read(progress), tokenizer, threads, staging)
        manifest = Manifest(
            token_bytes=tokenizer.dtype.itemsize,
            vocab_size=tokenizer.vocab_size,
            end_of_text=tokenizer.end_of_text,
            tokenizer_sha256=sha256(tokenizer_json),
            valid_characters=valid_characters,
            **splits,
        )
        output.commit(staging, manifest, tokenizer_json)
    return manifest


def _without(files: list[File], valid: list[File], output: Output) -> list[File]:
    """A folder of sources may also hold the held-out files, and an earlier output."""
    out = output.folder.local_path
    if out and any(Path(file.path).parent == out.resolve() for file in files):
        ours = ("manifest.json", "tokenizer.json", "train-*.bin", "valid-*.bin", "*.xxh3")
        written = {str(path) for pattern in ours for path in out.resolve().glob(pattern)}
        files = [file for file in files if file.path not in written]
    held_out = {file.path for file in valid}
    kept = [file for file in files if file.path not in held_out]
    if not files:
        raise UserError("there are no files to train on; name at least one source")
    if not kept:
        warn("the held-out text is the training text, so its loss will flatter the model")
    elif len(kept) < len(files):
        warn(f"{len(files) - len(kept)} file(s) named by --valid are left out of the training text")
    return kept or files


def _splitter(train: Corpus, valid: Corpus) -> Callable[[Progress], Labelled]:
    """A function that reads both splits from the start, each time that it is called."""
    hold_out = None if valid.files else plan_holdout(train.batches())
    total = sum(file.size for file in (*train.files, *valid.files))

    def labelled() -> Labelled:
        if hold_out:
            yield from hold_out(train.batches())
        else:  # held-out text first: it is short, and a mistake in it should not wait for the rest
            yield from (("valid", batch) for batch in valid.batches())
            yield from (("train", batch) for batch in train.batches())

    def read(progress: Progress) -> Labelled:
        train.bytes_read = 0
        for item in labelled():
            yield item
            progress("encoding", train.bytes_read + valid.bytes_read, total)

    return read


def _sample(labelled: Labelled, size: int, progress: Progress) -> Iterator[list[bytes]]:
    """The training documents that begin within the first `size` bytes."""
    taken = 0
    for split, batch in labelled:
        if split == "train":
            texts = []
            for text in batch.texts:
                if taken < size:
                    texts.append(text)
                    taken += len(text)
            progress("learning merges", min(taken, size), size)
            yield texts
            if taken >= size:
                return


def _write(
    labelled: Labelled, tokenizer: Tokenizer, threads: int | None, folder: Path
) -> tuple[dict[str, Split], int]:
    """Write the shards. Returns the splits, and the number of held-out characters."""
    documents: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    valid_characters = 0
    writers = {split: ShardWriter(folder, split, tokenizer.dtype) for split in ("train", "valid")}
    with contextlib.closing(writers["train"]), contextlib.closing(writers["valid"]):
        for split, (texts, unfinished), ids in _encoded(labelled, tokenizer, threads):
            writers[split].write(ids[:-1] if unfinished else ids)
            documents[split] += len(texts) - unfinished
            sizes[split] += sum(map(len, texts))
            if split == "valid":
                valid_characters += sum(len(text.decode()) for text in texts)
        for writer in writers.values():
            writer.finish()
    splits = {s: Split(documents[s], sizes[s], tuple(writers[s].shards)) for s in writers}
    return splits, valid_characters


def _encoded(
    labelled: Iterable[tuple[str, Batch]], tokenizer: Tokenizer, threads: int | None
) -> Iterator[tuple[str, Batch, np.ndarray]]:
    """Encodes without the GIL while this thread reads the next batches and writes the last."""
    pending: deque[tuple[str, Batch, Future[np.ndarray]]] = deque()

    def finished(leave: int) -> Iterator[tuple[str, Batch, np.ndarray]]:
        while len(pending) > leave:
            split, batch, ids = pending.popleft()
            yield split, batch, ids.result()

    with ThreadPoolExecutor(1) as pool:
        for split, batch in labelled:
            ids = pool.submit(tokenizer.encode_documents, batch.texts, threads)
            pending.append((split, batch, ids))
            yield from finished(leave=4)
        yield from finished(leave=0)
