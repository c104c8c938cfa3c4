from types import SimpleNamespace

import pytest

from elastic_gpt.cli import main
from tests.use.runs import SHAPES, load, make_run


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and checks its exit code."""

    def run(*arguments, code=0):
        capsys.readouterr()
        actual = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        assert actual == code, captured.err
        return captured

    return run


@pytest.fixture
def run(tmp_path):
    return make_run(tmp_path / "run")


@pytest.fixture(scope="session", params=SHAPES)
def export(request, tmp_path_factory):
    """A run and its export, with ONNX files. Tests must leave both as they are."""
    root = tmp_path_factory.mktemp("export")
    run = make_run(root / "run", SHAPES[request.param])
    assert main(["export", str(run), "--to", str(root / "model"), "--onnx"]) == 0
    return SimpleNamespace(run=run, trained=load(run), folder=root / "model")
