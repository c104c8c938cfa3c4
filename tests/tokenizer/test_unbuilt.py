"""After a plain `pip install .`, the checkout holds the source without its C++ core."""

import shutil
import sys

import pytest

from tests.operate.commands import ROOT

TRAIN = ["-m", "elastic_gpt.train", "--data=data", "--out=run"]


@pytest.mark.parametrize(
    ("words", "code"),
    [
        (TRAIN, 2),
        (["-c", "import elastic_gpt.tokenizer"], 1),
        pytest.param(
            ["-m", "torch.distributed.run", "--standalone", *TRAIN], 1, marks=pytest.mark.slow
        ),
    ],
    ids=["module", "import", "torchrun"],
)
def test_the_error_names_the_folder_and_the_fix(words, code, tmp_path, commands):
    unbuilt = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "elastic_gpt", tmp_path / "elastic_gpt", ignore=unbuilt)
    said = commands.run(sys.executable, *words, code=code)
    assert f"from {tmp_path}, where its C++ core is not built" in said
    assert "pip install -e ." in said and "circular" not in said
    assert code == 1 or "Traceback" not in said
