"""What was released keeps working: stored runs and data sets, and the public Python names.

Nothing in tests/stored/ ever changes. A new format gets a new folder.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from elastic_gpt.cli import main
from elastic_gpt.data.dataset import Dataset
from elastic_gpt.rendezvous.regroup import find_regrouper
from elastic_gpt.report.status import read_status
from elastic_gpt.run.folder import Run
from elastic_gpt.tokenizer import BytePairTokenizer, Tokenizer
from tests.islands.test_training import merged
from tests.jobs import logged, train

PER_NODE = ["--device=cpu", "--precision=fp32"]
STORED = sorted(Path(__file__).with_name("stored").iterdir())
since_islands_and_chats = pytest.mark.parametrize(
    "expected", STORED[2:], ids=lambda p: p.name, indirect=True
)


@pytest.fixture(params=STORED, ids=lambda p: p.name)
def expected(request, tmp_path, monkeypatch):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def assert_opens_whole(run, expected, capsys):
    def printed(*words):
        assert main(words) == 0
        return capsys.readouterr().out

    assert "verified" in printed("snapshots", run, "--verify")
    status = json.loads(printed("status", run, "--json"))
    assert {key: status[key] for key in expected["status"]} == expected["status"]
    *others, score = json.loads(printed("eval", run, "--json"))
    assert 1 + len(others) == len(expected.get("mix", ["data"]))  # one for each source
    for key, value in expected["eval"].items():
        assert score[key] == (pytest.approx(value, 1e-4) if isinstance(value, float) else value)


def test_a_stored_run_opens_whole(expected, capsys):
    assert_opens_whole("run", expected, capsys)


def test_a_stored_run_trains_on_as_it_would_have(expected):
    """The losses depend on the order of the data, the moments and the schedule."""
    data = expected.get("mix", "data")
    output = train(data, "run", {"config": "options.yaml", "steps": 24})
    assert list(logged(output).values()) == pytest.approx(expected["next_losses"], abs=3e-4)


def test_a_stored_run_resumes_with_the_options_that_it_remembers(expected, capsys):
    assert main(["snapshots", "run"]) == 0
    assert re.findall(r"step (\d+) .* pinned", capsys.readouterr().out) == expected.get("pins", [])
    command = [sys.executable, "-m", "elastic_gpt", "train", "--out=run", "--steps=24"]
    output = subprocess.run([*command, *PER_NODE], capture_output=True, text=True, check=True)
    assert list(logged(output.stdout).values()) == pytest.approx(expected["next_losses"], abs=3e-4)


@since_islands_and_chats
def test_a_stored_island_run_opens_whole_and_goes_on_as_a_group(expected, capsys):
    """The losses depend on the samples that the islands left owed."""
    assert_opens_whole("islands", expected["islands"], capsys)
    output = train("data", "islands", {"config": "options.yaml", "steps": 24, "sync_every": 0})
    losses = expected["islands"]["next_losses"]
    assert list(logged(output).values()) == pytest.approx(losses, abs=3e-4)


@since_islands_and_chats
def test_a_stored_island_run_goes_on_as_an_island_with_each_sample_used_once(expected):
    command = [sys.executable, "-m", "elastic_gpt", "train", "--out=islands", "--steps=24"]
    subprocess.run([*command, *PER_NODE], capture_output=True, check=True)
    assert sorted(merged(Run("islands"))) == list(range(24 * 4))


@since_islands_and_chats
def test_the_members_of_a_run_that_has_ended_are_its_last_islands(expected):
    status = read_status(Run("islands"))
    assert status.members == [island["name"] for island in status.islands]
    assert status.world_size == 2


@since_islands_and_chats
def test_stored_chats_keep_their_text_and_what_the_loss_counts(expected):
    chats = Dataset.open("chats")
    ids, counted = chats.train.chat(0)
    assert expected["chats"] == {
        "count": [len(chats.train.lengths), len(chats.valid.lengths)],
        "first": chats.tokenizer.decode(ids),
        "counted": chats.tokenizer.decode(ids[counted.astype(bool)]),
    }


def test_the_public_python_names(expected, monkeypatch):
    dataset = Dataset.open("data")
    tokenizer = Tokenizer.from_json(dataset.tokenizer_json)
    text = tokenizer.decode(dataset.train.read(0, 12))
    assert text == expected["first_text"]
    assert tokenizer.encode(text) == dataset.train.read(0, 12).tolist()
    assert [len(dataset.train), len(dataset.valid)] == expected["tokens"]

    learned = BytePairTokenizer.learn([[b"low lower lowest"]], vocab_size=261)
    assert Tokenizer.from_json(learned.to_json()).encode("low low!") == [257, 258, 33]

    monkeypatch.setenv("ELASTIC_GPT_REGROUP_FILE", "request")
    find_regrouper().request()
    assert Path("request").exists()
