"""The `elastic-gpt` command.

Each subcommand is a module with `main(argv) -> int`, imported only when it is asked for, so that
those which need no torch start at once.
"""

import difflib
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from elastic_gpt.errors import Error, UserError, report

COMMANDS = {
    "plan": "estimate what some GPUs can train for some hours or dollars",
    "prepare": "learn a tokenizer and turn text into token shards",
    "train": "train in one process, without a launcher",
    "launch": "train on this node, alone or with others; the same command on each",
    "doctor": "check this machine, its storage and its links before a run",
    "status": "show how a run is doing, or compare several",
    "stop": "end a run cleanly, from any machine",
    "snapshots": "list a run's snapshots, verify them, pin one or roll back",
    "fork": "make a new run from a snapshot, for a cooldown or another recipe",
    "sample": "write text with a run's model",
    "eval": "score runs on held-out text",
    "export": "write a model for transformers, ONNX or llama.cpp",
    "drill": "put a local cluster through faults and check the result",
    "demo": "train on two local nodes, kill one and bring it back",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        return _dispatch(arguments)
    except Error as error:
        return report(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `elastic-gpt sample RUN | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _dispatch(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print("usage: elastic-gpt COMMAND [--help]\n")
        for name, summary in COMMANDS.items():
            print(f"  {name:<11}{summary}")
        return 0
    name, *rest = arguments
    if name == "--version":
        from importlib.metadata import version

        print(version("elastic-gpt"))
        return 0
    if name not in COMMANDS:
        close = difflib.get_close_matches(name, COMMANDS, n=1)
        fix = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(COMMANDS)}"
        raise UserError(f"there is no command {name!r}; {fix}")
    return importlib.import_module(f"elastic_gpt.cli.{name}").main(rest)
