import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

from elastic_gpt.errors import UserError
from tests.use.runs import learn_tokenizer, load, start_from, stories


def filled_in(config):
    return vars(config) | config.sizes._asdict()


@pytest.fixture
def copy(export, tmp_path):
    return shutil.copytree(export.folder, tmp_path / "copy")


def test_the_weights_come_back_bit_for_bit(cli, export, tmp_path):
    remote, saved_again = f"memory://{tmp_path.name}/model", tmp_path / "again"
    cli("export", export.run, "--to", remote)
    for auto in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
        auto.from_pretrained(export.folder).save_pretrained(saved_again)
    original = export.trained.model
    for source in (export.run, export.trained.snapshot.folder, export.folder, remote, saved_again):
        model = start_from(source)
        assert filled_in(model.config) == filled_in(original.config) | {"dropout": 0.1}
        torch.testing.assert_close(model.state_dict(), original.state_dict(), atol=0, rtol=0)


def test_the_context_can_shrink_and_with_rotary_positions_grow(export):
    original, tokens = export.trained.model, torch.arange(16)[None]
    for source in (export.run, export.folder):
        torch.testing.assert_close(start_from(source, context=16)(tokens), original(tokens))
        longest = 96 if original.config.positions == "rotary" else 48
        assert start_from(source, context=96).config.context == longest


def test_another_tokenizer_is_refused_with_the_fix(export):
    for source in (export.run, export.folder):
        with pytest.raises(UserError, match=f"prepare --tokenizer {source}/tokenizer.json"):
            start_from(source, learn_tokenizer(290))


def test_a_slip_in_a_path_is_not_taken_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", pytest.fail)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for slip in ("runs/olb", "./olb", "runs"):
        with pytest.raises(UserError, match="no run and no exported model"):
            start_from(slip)


@pytest.mark.slow
def test_training_goes_on_from_an_export_and_resumes_without_it(cli, export, copy, tmp_path):
    text, data, run = tmp_path / "text.txt", tmp_path / "data", tmp_path / "run"
    text.write_text("\n<|endoftext|>\n".join(stories(200, seed=2)), "utf-8")
    cli("prepare", text, "--out", data, "--tokenizer", copy / "tokenizer.json")

    def train(steps):
        flags = ["--data", data, "--out", run, "--init-from", copy, "--steps", str(steps)]
        subprocess.run([sys.executable, "-m", "elastic_gpt", "train", *flags], check=True)

    train(1)  # at a hundredth of the learning rate, which moves no weight far
    ours, source = load(run).model, export.trained.model
    torch.testing.assert_close(ours.state_dict(), source.state_dict(), atol=1e-3, rtol=0)
    shutil.rmtree(copy)
    train(40)
    before, after = json.loads(cli("eval", export.run, run, "--json").out)
    assert after["loss"] < before["loss"]
