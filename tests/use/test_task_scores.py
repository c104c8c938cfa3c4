"""The files and commands of docs/task-scores.md, as they are written. `lm-eval` must be on PATH."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch

from tests.operate.commands import ROOT, need
from tests.use.gguf_cases import MODELS
from tests.use.runs import load, make_run

PAGE = (ROOT / "docs" / "task-scores.md").read_text("utf-8")
BLOCKS = dict(re.findall(r"^```(\w+)\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))


def log_likelihood(trained, start, ending):
    ids, known = trained.tokenizer.encode(f"{start} {ending}"), len(trained.tokenizer.encode(start))
    logits = trained.model(torch.tensor([ids[:-1]]))[0]
    return logits.log_softmax(-1)[range(known - 1, len(ids) - 1), ids[known:]].sum().item()


@pytest.mark.slow
def test_the_harness_finds_our_log_likelihoods(tmp_path, commands):
    need("lm-eval")
    trained = load(make_run(tmp_path / "runs" / "one", MODELS["qwen3"]))
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / "questions.jsonl").write_text(BLOCKS["json"], "utf-8")
    (tmp_path / "tasks" / "endings.yaml").write_text(BLOCKS["yaml"], "utf-8")
    commands.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    commands.env["HF_HOME"] = str(tmp_path / "hub")
    commands.run("sh", "-ec", BLOCKS["sh"])

    questions = list(map(json.loads, BLOCKS["json"].splitlines()))
    [samples] = tmp_path.glob("scores/*/samples_endings_*.jsonl")
    right, right_by_length = 0, 0
    for question, line in zip(questions, samples.read_text("utf-8").splitlines(), strict=True):
        endings = question["endings"]
        ours = torch.tensor([log_likelihood(trained, question["start"], text) for text in endings])
        theirs = [float(value) for value, _ in json.loads(line)["filtered_resps"]]
        assert theirs == pytest.approx(ours.tolist(), abs=1e-3)
        lengths = torch.tensor(list(map(len, endings)))
        right += ours.argmax().item() == question["answer"]
        right_by_length += (ours / lengths).argmax().item() == question["answer"]
    [results] = tmp_path.glob("scores/*/results_*.json")
    scores = json.loads(results.read_text())["results"]["endings"]
    assert scores["acc,none"] == pytest.approx(right / len(questions))
    assert scores["acc_norm,none"] == pytest.approx(right_by_length / len(questions))
