"""Write a run's model as a folder that transformers loads, and check it before publishing it."""

import argparse
import importlib.util
import tempfile
from collections.abc import Sequence
from pathlib import Path

from elastic_gpt.cli.arguments import Parser
from elastic_gpt.errors import StorageError, UserError
from elastic_gpt.gpt.export.destination import check_destination, publish
from elastic_gpt.gpt.export.gguf_vocabulary import Vocabulary, to_vocabulary
from elastic_gpt.gpt.export.push import Repository
from elastic_gpt.gpt.model.source import Source
from elastic_gpt.storage import Folder


def main(argv: Sequence[str]) -> int:
    arguments = _parse(argv)
    source = Source.open(arguments.run, arguments.snapshot)
    destination = Folder(arguments.to)
    check_destination(destination, arguments.overwrite)
    if arguments.onnx and not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise UserError("--onnx needs two more packages: pip install onnx onnxruntime")
    gguf = _gguf_vocabulary(source) if arguments.gguf else None
    repository = None if arguments.push is None else Repository(arguments.push, arguments.revision)
    if repository:
        repository.check()

    from elastic_gpt.gpt.export.staging import stage
    from elastic_gpt.gpt.model.trained import load_trained

    trained = load_trained(source)
    step = trained.snapshot.name.step
    with tempfile.TemporaryDirectory(prefix="elastic-gpt-export-") as scratch:
        staged = Path(scratch)
        try:
            findings = stage(trained, staged, arguments.prompt, repository, arguments.onnx, gguf)
        except OSError as error:
            raise StorageError(f"cannot make the export in {staged} ($TMPDIR): {error}") from None
        for finding in findings:
            print(f"checked {finding}")
        publish(staged, destination)
        also = ", with model.gguf for llama.cpp" if gguf else ""
        print(f"exported step {step} of {source.run} to {destination}{also}", flush=True)
        if repository:
            print(f"pushed {repository.push(staged, f'Export step {step} with elastic-gpt')}")
    return 0


def _gguf_vocabulary(source: Source) -> Vocabulary:
    vocabulary = to_vocabulary(source.run.tokenizer)
    if not importlib.util.find_spec("gguf"):
        raise UserError("--gguf needs one more package: pip install gguf")
    return vocabulary


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser("export", __doc__)
    add = parser.add_argument
    add("run", metavar="RUN", help="a run's path or URL")
    add("--to", required=True, metavar="DIR", help="a new or empty folder, at a path or URL")
    add("--overwrite", action="store_true", help="replace an earlier export in that folder")
    add("--onnx", action="store_true", help="add fp32 and 8-bit ONNX files for Transformers.js")
    add("--gguf", action="store_true", help="add model.gguf for llama.cpp")
    add("--prompt", metavar="TEXT", help="for the example in the model card")
    add("--push", metavar="REPO", help="upload to OWNER/NAME on the Hugging Face Hub as well")
    add("--revision", metavar="NAME", help="the branch to push to (default: main)")
    add("--snapshot", metavar="STEP", help="a step, a name or `best` (default: the newest)")
    arguments = parser.parse_args(argv)
    if arguments.revision is not None and arguments.push is None:
        parser.error("--revision names a branch to push to, so it needs --push")
    if "" in (arguments.prompt, arguments.revision):
        parser.error("--prompt and --revision cannot be empty")
    return arguments
