"""Trainer as a guest in its caller's process."""

import json
import multiprocessing
import random
import signal
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim

import elastic_gpt
from elastic_gpt.cli import main
from elastic_gpt.engine.device import Device
from elastic_gpt.run.folder import Run
from elastic_gpt.trainer.loader import restoring_random_numbers, to_device
from elastic_gpt.trainer.skeleton import put_together, take_apart
from tests.jobs import status
from tests.trainer.plain import distance, plain_loop, small


def trainer_of(parts, out, **options):
    return elastic_gpt.Trainer(**parts | options, out=out, global_batch=16)


def finish(out, steps=9, parts=None, **options):
    parts = parts or small(seed=1)
    numbers = [step.number for step in trainer_of(parts, out, **options).steps(steps)]
    return numbers, parts["model"].state_dict()


def undisturbed(steps=9):
    plain_loop(steps, 16, **(parts := small()))
    return parts["model"].state_dict()


def fail(*_):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("leave", "error"),
    [(None, None), (fail, ZeroDivisionError), (lambda: signal.raise_signal(2), KeyboardInterrupt)],
    ids=["break", "exception", "Ctrl-C"],
)
def test_leaving_the_loop_saves_the_step_and_leaves_the_process_as_it_was(tmp_path, leave, error):
    def process():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, random.getstate(), torch.get_rng_state().tolist(), torch.get_num_threads()

    parts, raised = small(), None
    before, threads = process(), set(threading.enumerate())
    try:
        for step in trainer_of(parts, tmp_path, num_workers=1).steps(9):
            if step.number == 4:
                if not leave:
                    break
                leave()
    except (ZeroDivisionError, KeyboardInterrupt) as caught:
        raised = type(caught)
    assert raised is error and status(tmp_path).snapshot_step == 4
    assert process() == before and set(threading.enumerate()) <= threads
    assert multiprocessing.active_children() == []
    parts["loss"](parts["dataset"][:4]).backward()
    assert all(parameter.grad is not None for parameter in parts["model"].parameters())
    numbers, weights = finish(tmp_path)
    assert numbers == [5, 6, 7, 8, 9] and distance(weights, undisturbed()) < 1e-6


def test_a_step_that_fails_leaves_no_trace_in_the_buffers(tmp_path):
    parts = small()

    def loss(batch):
        value = parts["loss"](batch)
        return fail() if parts["model"][1].num_batches_tracked == 4 else value

    with pytest.raises(ZeroDivisionError):
        finish(tmp_path, parts=parts, loss=loss)
    for weights in (elastic_gpt.load_state(tmp_path), parts["model"].state_dict()):
        assert distance(weights, undisturbed(3)) < 1e-6


def test_a_trainer_whose_first_step_failed_can_be_tried_again(tmp_path):
    parts, mended = small(), []
    trainer = trainer_of(parts, tmp_path, loss=lambda b: parts["loss"](b) if mended else fail())
    with pytest.raises(ZeroDivisionError):
        list(trainer.steps(9))
    mended.append(True)
    assert len(list(trainer.steps(9))) == 9
    assert distance(parts["model"].state_dict(), undisturbed()) < 1e-6


def test_sigterm_lets_the_step_end_and_then_reaches_the_callers_handler(tmp_path):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(status(tmp_path).snapshot_step))
    try:
        for step in trainer_of(small(), tmp_path).steps(9):
            if step.number == 2:
                signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [3]


def test_a_finished_run_gives_its_weights_and_takes_no_step(tmp_path):
    finish(tmp_path, parts=small())
    numbers, weights = finish(tmp_path)
    assert numbers == [] and distance(weights, undisturbed()) < 1e-6


class Sum:
    """Its `state_dict` is a copy, and has a tensor only after the first step."""

    def __init__(self):
        self.total, self.seen = None, []

    def state_dict(self):
        return {"total": None if self.total is None else self.total.clone(), "seen": [*self.seen]}

    def load_state_dict(self, stored):
        self.total, self.seen = stored["total"], stored["seen"]


def test_further_state_and_the_bodys_random_numbers_survive_a_resume(tmp_path):
    def run(out, *budgets):
        for steps in budgets:
            parts, own = small(), Sum()
            for step in trainer_of(parts, out, state={"sum": own}).steps(steps):
                noisy = parts["model"][0].weight.detach() + torch.rand(())
                own.total = noisy if own.total is None else own.total + noisy
                own.seen.append((step.number, random.random()))
        return own.total.tolist(), own.seen

    assert run(tmp_path / "a", 2, 5, 6) == run(tmp_path / "b", 6)


def test_evaluations_and_logged_values_reach_status_and_tensorboard(tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    parts = small()
    trainer, model, dataset = trainer_of(parts, tmp_path), parts["model"], parts["dataset"]
    model[2].eval()
    for step in trainer.steps(4):
        step.log(half=torch.tensor(step.number / 2), lost=float("nan"))
        found = trainer.evaluate(dataset)
    assert [module.training for module in model] == [True, True, False, True, True]
    model.eval()
    assert found == pytest.approx(parts["loss"](dataset[:]).item()) == trainer.evaluate(dataset)
    assert (status(tmp_path).held_out_loss, status(tmp_path).logged) == (found, {"half": 2.0})
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [point.value for point in board.Scalars("script/half")] == [0.5, 1, 1.5, 2]
    capsys.readouterr()
    assert main(["status", str(tmp_path), "--html", str(tmp_path / "page.html")]) == 0
    assert main(["status", str(tmp_path)]) == 0
    shown = capsys.readouterr().out + (tmp_path / "page.html").read_text()
    assert "samples seen   64" in shown and "half" in shown and "token" not in shown


def test_the_commands_for_any_run_work_and_those_for_a_gpt_say_why_not(tmp_path, capsys):
    def frozen():
        (parts := small())["model"][0].requires_grad_(False)
        return parts

    run, fork = str(tmp_path / "run"), str(tmp_path / "fork")
    finish(run, parts=frozen(), snapshot_every=4, keep_every=4)
    assert main(["snapshots", run, "--verify"]) == 0
    assert main(["fork", run, "--to", fork]) == 0
    assert distance(elastic_gpt.load_state(fork), elastic_gpt.load_state(run)) == 0
    assert main(["status", run, fork]) == 0
    assert finish(fork, 11, frozen())[0] == [10, 11]
    for words in (
        ["sample", run],
        ["eval", run],
        ["export", run, f"--to={tmp_path}/export"],
        ["train", f"--out={run}"],
    ):
        assert main(words) == 2
        assert "is not a GPT's run" in capsys.readouterr().err


class Holds:
    def __init__(self, value):
        self.state_dict, self.load_state_dict = lambda: {"x": value}, print


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: {"dataset": iter(p["dataset"])}, "must have __len__ and __getitem__"),
        (lambda p: {"dataset": torch.utils.data.DataLoader(p["dataset"])}, "DataLoader is read in"),
        (lambda p: {"dataset": []}, "is empty"),
        (lambda p: {"optimizer": optim.LBFGS(p["model"].parameters())}, "steps with a closure"),
        (
            lambda p: {"optimizer": optim.SGD([nn.Parameter(torch.ones(3))])},
            r"shape \[3\] that is not",
        ),
        (
            lambda p: {"scheduler": optim.lr_scheduler.ReduceLROnPlateau(p["optimizer"])},
            "needs an arg",
        ),
        (lambda p: {"state": {"a": Holds(object())}}, "cannot keep state/a/x: a object is neither"),
        (lambda p: {"state": {"a": Holds(torch.ones(1) * 1j)}}, "complex64"),
        (lambda p: {"state": {"a": [1]}}, "has no state_dict"),
        (lambda p: {"model": p["model"].append(nn.LazyLinear(2))}, "has no values yet"),
        (lambda p: {"model": p["model"].append(nn.Embedding(2, 2, sparse=True))}, "sparse=False"),
        (lambda p: {"model": p["model"].requires_grad_(False)}, "nothing can be trained"),
        (lambda p: {"parallel": "fsdp"}, "keeps the whole model on every worker"),
        (lambda p: {"snapshot_evry": 3}, "try snapshot_every"),
        (lambda p: {"batch": "8"}, "batch cannot be '8'"),
        (lambda p: {"clip": -1}, "at least 0"),
    ],
)
def test_what_cannot_be_kept_is_refused_at_the_start(tmp_path, change, message):
    parts = small()
    with pytest.raises(elastic_gpt.UserError, match=message):
        trainer_of(parts, tmp_path / "run", **change(parts))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda: small(norm=False),
            r"the model's 1.weight is missing, but the run has float32 \[8",
        ),
        (lambda: small(optim.SGD), "the optimizer is SGD, but the run has AdamW"),
        (lambda: small() | {"dataset": [0] * 50}, "length is 50, but the run has 100"),
        (lambda: small() | {"state": {"sum": Sum()}}, "kept beside the model"),
        (lambda: small() | {"shuffle": False}, "shuffle is False"),
    ],
)
def test_another_script_cannot_resume_the_run(tmp_path, change, message):
    finish(tmp_path, 2)
    with pytest.raises(elastic_gpt.UserError, match=message):
        finish(tmp_path, parts=change())
    assert [name.step for name in Run(str(tmp_path)).snapshots.names()] == [2]


@pytest.mark.parametrize(
    ("meddle", "message"),
    [
        (lambda p: p["model"][0].requires_grad_(True), "requires_grad of 0.weight has changed"),
        (lambda p: p["model"][0].weight.data.add_(1), "a frozen parameter has changed"),
        (lambda p: p["optimizer"].add_param_group({"params": []}), "groups have changed"),
        (lambda p: p["model"].register_buffer("late", torch.ones(1)), "late has come or gone"),
    ],
)
def test_a_change_that_a_snapshot_would_miss_is_an_error(tmp_path, meddle, message):
    (parts := small())["model"][0].requires_grad_(False)
    with pytest.raises(elastic_gpt.UserError, match=message):
        for _ in trainer_of(parts, tmp_path).steps(3):
            meddle(parts)


def test_a_loss_for_each_sample_is_explained(tmp_path):
    parts = small()
    with pytest.raises(elastic_gpt.UserError, match=r"mean over the batch.*not shape \[16, 1\]"):
        finish(tmp_path, parts=parts, loss=lambda batch: parts["model"](batch[0]))


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda outputs: outputs, r"shape \[16, 1\]"),
        (lambda outputs: outputs.abs().mean(), "a gradient"),
        (lambda outputs: {"accuracy": 0.5}, "type dict"),
    ],
    ids=["outputs", "a second loss", "metrics"],
)
def test_a_second_value_that_is_no_count_is_explained(tmp_path, second, message):
    def loss(batch):
        outputs = parts["model"](batch[0])
        return outputs.square().mean(), second(outputs)

    parts = small()
    with pytest.raises(elastic_gpt.UserError, match=rf"\(sum, count\).* has {message}"):
        finish(tmp_path, parts=parts, loss=loss)


PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3)


@given(
    st.recursive(
        PLAIN,
        lambda inner: (
            st.lists(inner) | st.tuples(inner) | st.dictionaries(PLAIN, inner) | st.sets(PLAIN)
        ),
        max_leaves=8,
    )
)
@settings(max_examples=25)
def test_plain_values_come_back_from_json_as_they_were(value):
    skeleton = json.loads(json.dumps(take_apart(value, "x", {}), sort_keys=True))
    assert put_together(skeleton, "x", {}, torch.device("cpu")) == value


def test_an_evaluation_undoes_what_a_modules_own_eval_does(tmp_path):
    class Merging(nn.Identity):
        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    (parts := small())["model"].append(merging := Merging())
    trainer_of(parts, tmp_path).evaluate(parts["dataset"])
    assert merging.training and not merging.is_merged


def test_a_mode_that_the_body_leaves_on_is_pointed_out_once(tmp_path, capsys):
    parts = small()
    trainer = trainer_of(parts, tmp_path)
    for step in trainer.steps(5):
        trainer.evaluate(parts["dataset"])
        if step.number == 3:
            assert "eval()" not in capsys.readouterr().err
            parts["model"].eval()
    assert capsys.readouterr().err.count("switched the model between train() and eval()") == 1


def test_a_change_between_two_loops_is_not_undone_in_silence(tmp_path, capsys):
    parts = small()
    trainer = trainer_of(parts, tmp_path)
    for steps in (1, 2):
        list(trainer.steps(steps))
    assert "since the last loop" not in capsys.readouterr().err
    parts["optimizer"].param_groups[0]["lr"] /= 10
    list(trainer.steps(3))
    assert "since the last loop" in capsys.readouterr().err


def test_a_nested_batch_moves_to_the_device_as_torch_would_move_it():
    packed = nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
    batch = {"text": packed, "more": [(torch.ones(1), "name")]}
    moved = to_device(batch, Device(torch.device("meta")))
    assert moved["text"].data.is_meta and moved["text"].batch_sizes.is_cpu
    assert moved["more"][0][0].is_meta and moved["more"][0][1] == "name"


def test_a_gpus_generator_is_restored_too(monkeypatch):
    monkeypatch.setattr(torch.cuda, "default_generators", (stand_in := torch.Generator(),))
    before = stand_in.get_state()
    with restoring_random_numbers():
        stand_in.manual_seed(1)
    assert torch.equal(stand_in.get_state(), before)
