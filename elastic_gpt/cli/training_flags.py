"""Training flags and YAML files, turned into a `Config`. A flag beats the file."""

import argparse
import dataclasses
import difflib
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jsonargparse
import yaml

from elastic_gpt.config import BUDGET_UNITS, Config, flag
from elastic_gpt.errors import UserError

PRESETS = Path(__file__).parent.parent / "presets"
_SHAPE = ("model.layers", "model.heads", "model.width", "model.positions", "model.activation")


class Request(NamedTuple):
    data: str
    out: str
    config: Config


def parse_training_flags(argv: Sequence[str], prog: str = "elastic-gpt train") -> Request:
    parser = _parser(prog)
    known = [name for action in parser._actions for name in action.option_strings]
    for word in argv:
        if word.startswith("--") and (name := word.partition("=")[0]) not in known:
            raise UserError(f"there is no flag {name}{_suggestion(name, known)}")
    flags = _given(parser.parse_args(list(argv), defaults=False))
    for name, meaning in (("data", "the output of `elastic-gpt prepare`"), ("out", "the run")):
        if name not in flags:
            raise UserError(f"--{name} is required: the folder or URL of {meaning}")
    data, out = flags.pop("data"), flags.pop("out")
    stored = _read_file(flags.pop("config", "tiny"), parser)
    if flags.keys() & set(BUDGET_UNITS):  # a budget replaces the file's, whatever their units
        stored = {name: value for name, value in stored.items() if name not in BUDGET_UNITS}
    if flags.get("init_from") and (clash := [name for name in _SHAPE if name in flags]):
        raise UserError(f"--init-from decides the model's shape; drop {flag(clash[0])}")
    return Request(data, out, Config.from_flat(stored | flags))


def read_preset(name: str, **changes: Any) -> Config:
    """A preset or YAML file, with changes under their dotted names."""
    return Config.from_flat(_read_file(name, _parser("")) | changes)


class _Parser(jsonargparse.ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        key = message.partition('"')[2].partition('"')[0]
        kinds = {name: kind for name, kind, _ in _options(Config)}
        if message.startswith("Parser key") and key in kinds:
            value = message.rpartition(
                "Given value: " if "Given value: " in message else "Got value: "
            )
            message = f"{flag(key)} takes {_describe(kinds[key])}, not {value[2].strip()!r}"
        raise UserError(message)


def _parser(prog: str) -> _Parser:
    parser = _Parser(
        prog=prog,
        usage=f"{prog} --data DATA --out RUN [--config PRESET_OR_YAML] [options]",
        description="Train a GPT. The same command run again resumes.",
        formatter_class=argparse.HelpFormatter,
        allow_abbrev=False,
    )
    presets = ", ".join(_preset_names())
    parser.add_argument("--data", help="folder or URL written by `elastic-gpt prepare`")
    parser.add_argument("--out", metavar="RUN", help="the run's folder or URL, shared by all nodes")
    parser.add_argument("--config", help=f"{presets}, or a YAML file (default: tiny)")
    for name, kind, option in _options(Config):
        text = option.metadata["help"]
        if kind is bool:
            parser.add_argument(
                flag(name), type=bool, nargs="?", const=True, metavar="false", help=text
            )
            continue
        if option.default is not None:
            text += f" (default: {option.default})"
        metavar = None if typing.get_origin(kind) is typing.Literal else "X"
        parser.add_argument(flag(name), type=kind, metavar=metavar, help=text)
    return parser


def _options(group: Any, prefix: str = "") -> Iterator[tuple[str, Any, dataclasses.Field[Any]]]:
    kinds = typing.get_type_hints(group)
    for option in dataclasses.fields(group):
        if dataclasses.is_dataclass(kinds[option.name]):
            yield from _options(kinds[option.name], f"{option.name}.")
        else:
            yield prefix + option.name, kinds[option.name], option


def _read_file(name: str, parser: _Parser) -> dict[str, Any]:
    path = PRESETS / f"{name}.yaml" if name in _preset_names() else Path(name).expanduser()
    try:
        tree = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise UserError(
            f"--config {name} is neither a preset ({', '.join(_preset_names())}) nor a readable "
            f"file: {error.strerror}"
        ) from None
    except yaml.YAMLError as error:
        raise UserError(f"{name} is not valid YAML: {error}") from None
    if not isinstance(tree, yaml.MappingNode):
        raise UserError(f"{name} must hold `key: value` lines, such as `global_batch: 64`")
    known = [option for option, _, _ in _options(Config)]
    values = {}
    for key, node in _leaves(tree):
        where = f"{name}, line {node.start_mark.line + 1}"
        if key not in known:
            raise UserError(f"{where}: there is no option {key!r}{_suggestion(key, known)}")
        if key in values:
            raise UserError(f"{where} sets {key} twice; keep one")
        if not isinstance(node, yaml.ScalarNode):
            raise UserError(f"{where}: {key} takes one value, not a list")
        values[key] = None if node.tag.endswith(":null") else node.value
    try:  # as flags, so that both follow the same rules; PyYAML alone reads 3e-4 as text
        words = [f"{flag(key)}={value}" for key, value in values.items() if value is not None]
        return _given(parser.parse_args(words, defaults=False))
    except UserError as error:
        raise UserError(f"{name}: {error}") from None


def _leaves(tree: yaml.MappingNode, prefix: str = "") -> Iterator[tuple[str, yaml.Node]]:
    for key, value in tree.value:
        name = prefix + str(key.value).replace("-", "_")
        if isinstance(value, yaml.MappingNode):
            yield from _leaves(value, f"{name}.")
        else:
            yield name, value


def _given(namespace: jsonargparse.Namespace) -> dict[str, Any]:
    return dict(namespace.items())


def _preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def _suggestion(name: str, known: Sequence[str]) -> str:
    close = [option for option in known if option.endswith("." + name.lstrip("-"))]
    close = close or difflib.get_close_matches(name, known, n=1)
    return f"; did you mean {close[0]}?" if close else "; see --help"


def _describe(kind: Any) -> str:
    if typing.get_origin(kind) is typing.Literal:
        return " or ".join(typing.get_args(kind))
    words = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
    return " or ".join(words[part] for part in typing.get_args(kind) or [kind] if part in words)
