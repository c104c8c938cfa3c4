"""Time `prepare` with GPT-2's tokenizer, beside datasets with tiktoken and on ten times the input.

Each figure is a whole process, imports included. The peer needs: pip install datasets tiktoken
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from elastic_gpt.cli.arguments import positive_int
from elastic_gpt.errors import Error, UserError, report
from elastic_gpt.machine import available_cores

MB = 1_000_000
FORMS = ("parquet", "jsonl")
DOCUMENT_CHARACTERS = 4000  # about the length of a web page's text
ROW_GROUP = 1000  # as in FineWeb


class Result(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float
    tokens: float


def distinct_documents(source: str | None, size: int) -> list[str]:
    documents: dict[str, None] = {}
    for text in _texts(source):
        for start in range(0, len(text), DOCUMENT_CHARACTERS):
            if (document := text[start : start + DOCUMENT_CHARACTERS]) not in documents:
                documents[document] = None
                size -= len(document.encode())
                if size <= 0:
                    return list(documents)
    raise UserError(f"{size / MB:.0f} MB of distinct text are lacking; lower --mb, or pass --text")


def _texts(source: str | None) -> Iterator[str]:
    from elastic_gpt.data.sources import read_documents

    if source:
        return read_documents([source])
    paths = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    return (path.read_text("utf-8", "replace") for path in paths)


def write_inputs(folder: Path, source: str | None, size: int, times: int) -> None:
    """`1.FORM`, and `10.FORM` or the like, which has the same rows several times."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from elastic_gpt.tokenizer.loading import load_tokenizer

    (folder / "tokenizer.json").write_bytes(load_tokenizer("openai-community/gpt2").to_json())
    documents = distinct_documents(source, size)
    table = pa.table({"text": documents})
    lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in documents)
    for count in {1, times}:
        pq.write_table(pa.concat_tables([table] * count), folder / f"{count}.parquet", ROW_GROUP)
        with (folder / f"{count}.jsonl").open("w", encoding="utf-8") as file:
            file.writelines([lines] * count)


def run(command: Sequence[object], out: Path) -> Result:
    out.mkdir()
    started = time.perf_counter()
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(out / "home")}
    with (out / "log").open("w") as log:
        child = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=env)
    _, status, usage = os.wait4(child.pid, 0)
    seconds, child.returncode = time.perf_counter() - started, status
    if status:
        raise Error(f"{' '.join(map(str, command))} failed:\n{(out / 'log').read_text()}")
    tokens = sum(path.stat().st_size for path in out.glob("*.bin")) // 2
    shutil.rmtree(out)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Result(seconds, usage.ru_utime + usage.ru_stime, peak / MB, tokens)


def compare(form: str, folder: Path, options: argparse.Namespace) -> None:
    tokenizer, out, cores = folder / "tokenizer.json", folder / "out", available_cores()
    ours = [sys.executable, "-m", "elastic_gpt", "prepare", "--tokenizer", tokenizer, "--out", out]
    peer = [options.peer_python, "-I", Path(__file__).with_name("prepare_peer.py"), tokenizer]
    small, large = folder / f"1.{form}", folder / f"{options.times}.{form}"
    commands = {
        "elastic-gpt": [*ours, small],
        "datasets, tiktoken": [*peer, small, out, cores],
        f"elastic-gpt, {options.times} times": [*ours, large],
    }
    # The contenders take turns, so that a busy spell hits them all.
    rounds = [[run(command, out) for command in commands.values()] for _ in range(options.rounds)]
    results = [
        Result(*map(statistics.median, zip(*each, strict=True)))
        for each in zip(*rounds, strict=True)
    ]
    if results[0].tokens != results[1].tokens:
        raise Error(f"we made {results[0].tokens:,} tokens, and the peer {results[1].tokens:,}")
    print(f"\n{options.mb} MB from {form}, {results[0].tokens:,.0f} tokens")
    for name, result in zip(commands, results, strict=True):
        print(
            f"  {name:<24}{result.seconds:6.1f} s ({result.seconds / results[0].seconds:4.1f}×)"
            f"{result.cpu_seconds:7.1f} s of CPU "
            f"({result.cpu_seconds / results[0].cpu_seconds:4.1f}×)"
            f"{result.peak_mb:6.0f} MB at most in a process",
            flush=True,
        )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.prepare", description=__doc__)
    add = parser.add_argument
    add("--text", metavar="SOURCE", help="default: the installed packages' Python files")
    add("--mb", type=positive_int, default=100, help="of text that does not repeat (default: 100)")
    add("--times", type=positive_int, default=10, help="for the larger input (default: 10)")
    add("--rounds", type=positive_int, default=3, help="each figure is their median (default: 3)")
    add("--peer-python", default=sys.executable, help="an interpreter that has the peer")
    options = parser.parse_args(argv)
    print(f"{available_cores()} cores, load {os.getloadavg()[0]:.1f}")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            # In another process, since a child's peak memory begins at its parent's.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                arguments = (Path(scratch), options.text, options.mb * MB, options.times)
                pool.submit(write_inputs, *arguments).result()
            for form in FORMS:
                compare(form, Path(scratch), options)
    except Error as error:
        return report(error)
    return 0


if __name__ == "__main__":
    sys.exit(main())
