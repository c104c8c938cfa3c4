"""`status` and `stop`, on a run folder with a history whose sums can be checked by eye."""

import json
import os
import re
import shutil
import threading
import time
from contextlib import contextmanager
from html.parser import HTMLParser

import pytest

from elastic_gpt.cli import main
from elastic_gpt.gpt.config import Config
from elastic_gpt.report.chart import LEFT, RIGHT
from elastic_gpt.report.index import read_index, update_index
from elastic_gpt.run.events import EventLog
from elastic_gpt.run.folder import Run
from elastic_gpt.run.launches import Launches
from elastic_gpt.run.pulse import Pulse
from elastic_gpt.waiting import wait_for
from tests.operate.commands import ROOT, need
from tests.training_fixtures import gpt_description

EPOCH = 1_700_000_000
MARKUP = '</pre><script>document.title="run"</script><img src=x> & \x1b[31m"'


@pytest.fixture(autouse=True)
def quick_heartbeats(monkeypatch):
    for module in ("generations", "pulse"):
        monkeypatch.setattr(f"elastic_gpt.run.{module}.HEARTBEAT_INTERVAL_S", 0.05)


def new_run(url, tokenizer="", **options):
    run = Run(str(url))
    run.create(gpt_description(tokenizer=tokenizer, **options), {})
    return run


def add_generation(run, launched, first, last, workers, outcome, cause="", log=True, **start):
    """It begins 10 s after its launch, takes a step a second, and is last heard 5 s later."""
    number = run.generations.latest_number() + 1
    folder, began = run.generations[number].folder, EPOCH + launched + 10
    over, speed = began + last - first + 5, Config().tokens_per_step
    folder.publish_json("start.json", {"members": ["host"] * workers, "time": began, **start})
    beat = {"step": last, "steps_taken": last - first, "tokens_per_s": speed, "time": over}
    folder.publish_json("heartbeat-0.json", beat | {"loss": 1.5})
    if outcome:
        end = {"outcome": outcome, "cause": cause, "step": last, "time": over}
        folder.publish_json("end-0.json", end)
    events = [{"kind": "start", "step": first, "time": began, "launched": began - 10}]
    for step in range(first + 7, last, 7):
        values = {"step": step, "time": began + step - first, "loss": 100 / (step + 20)}
        events.append({"kind": "step", "tokens_per_s": speed, "learning_rate": 1 / step, **values})
    events += [events[-1] | {"kind": "eval"}, events[-1] | {"kind": "sample", "text": MARKUP}]
    writer = EventLog(run.folder, number, 0)
    for event in events if log else ():
        writer.write([event])


def add_history(run):
    add_generation(run, 0, 0, 100, 2, "interrupted", f"worker 1 on {MARKUP} died")
    add_generation(run, 120, 100, 200, 1, None)
    add_generation(run, 300, 150, 250, 2, "stopped", "asked")
    add_generation(run, 90_000, 250, 320, 4, "finished", "done")
    return run


def fields(capsys, *words):
    assert main(["status", "--json", *map(str, words)]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("scheme", ["file", "memory"])
def test_goodput_cost_and_restarts(tmp_path, capsys, scheme):
    run = add_history(new_run(f"{scheme}://{tmp_path}/run"))
    found = fields(capsys, run, "--price=3600")
    assert (found["state"], found["step"], found["world_size"]) == ("finished", 320, 4)
    assert found["elapsed_s"] == 415 + 85  # the day for which it was stopped does not count
    assert found["goodput"] == pytest.approx(320 / 500)
    assert found["cost"] == pytest.approx(115 * (2 + 1 + 2) + 85 * 4)
    restarts = [(r["fault"], r["pause_s"], r["steps_lost"]) for r in found["restarts"]]
    assert restarts == [(True, 20, 0), (True, 80, 50), (False, 89_600, 0)]
    assert found["restarts"][1]["cause"] == "all its workers vanished"


def test_generations_without_events_or_without_steps(tmp_path, capsys):
    run = new_run(tmp_path)
    add_generation(run, 0, 0, 20, 1, None, log=False)
    add_generation(run, 40, 20, 20, 1, "interrupted", "no luck")
    add_generation(run, 60, 20, 30, 1, "finished")
    restarts = fields(capsys, run)["restarts"]
    assert [(r["pause_s"], r["steps_lost"]) for r in restarts] == [(None, 0), (40, 0)]


def test_a_run_that_has_not_begun(tmp_path, capsys):
    found = fields(capsys, new_run(tmp_path), "--html", tmp_path / "page.html")
    assert (found["step"], found["goodput"], found["restarts"]) == (0, None, [])


def test_the_text_lists_restarts_and_holds_no_control_codes(tmp_path, capsys):
    assert main(["status", str(add_history(new_run(tmp_path)))]) == 0
    text = capsys.readouterr().out
    assert re.search(r"goodput +64.0%", text) and re.search(r"80.00 s +50 +all its", text)
    assert "\x1b" not in text


@pytest.mark.parametrize("flag", ["--price=-1", "--price=nan", "--html=/dev/null/page.html"])
def test_mistakes(tmp_path, capsys, flag):
    assert main(["status", str(new_run(tmp_path)), flag]) == 2
    assert flag.partition("=")[0] in capsys.readouterr().err


def test_a_stored_run_shows_its_budget_tokens_and_learning_rate(capsys):
    found = fields(capsys, ROOT / "tests/stored/1/run")
    assert (found["budget"], found["tokens_seen"]) == ("20 steps", 20 * 4 * 16)
    assert (round(found["learning_rate"], 6), found["blow_up"]) == (0.002197, None)


def test_the_heartbeat_says_the_budget_the_learning_rate_and_a_blow_up(tmp_path, capsys):
    run, blow_up = add_history(new_run(tmp_path)), {"after_step": 300, "from": 4.8, "to": 79.0}
    news = {"step": 320, "budget": "9 epochs", "learning_rate": 0.0, "blow_up": blow_up}
    run.generations[4].beat(0, news)
    assert news.items() <= fields(capsys, run).items()
    main(["status", str(run)])
    text = capsys.readouterr().out
    for line in ("blow-up +the loss went from 4.8 to 79 after step 300", "tokens seen +655,360"):
        assert re.search(line, text)


def test_changes_are_shown_even_from_the_index_alone(tmp_path, capsys):
    run = new_run(tmp_path)
    for number in range(14):
        change = {"option": "optimizer.lr", "before": number, "after": 0.5, "per_node": False}
        first = 10 * number
        add_generation(run, 9 * first, first, first + 10, 1, "stopped", changes=[change])
    update_index(run)
    assert 2 in read_index(run, 14)
    shutil.rmtree(tmp_path / "generations/000002")
    changes = fields(capsys, run)["changes"]
    assert [(c["step"], c["before"]) for c in changes] == [(10 * n, n) for n in range(14)]
    for flags, count in (([], 10), (["--all"], 14)):
        main(["status", str(run), *flags])
        text = capsys.readouterr().out
        assert text.count("--optimizer.lr changes") == count and "from 13 to 0.5" in text


@pytest.fixture
def sweep(tmp_path):
    """The second run has twice the batch, and was rolled back from step 200 to 50."""
    first, second = new_run(tmp_path / "a"), new_run(tmp_path / "<img src=y>", global_batch=32)
    add_generation(first, 0, 0, 100, 1, "finished", options={"steps": 100}, data="/here")
    add_generation(second, 0, 0, 200, 1, "stopped", options={"wandb": "old"})
    add_generation(second, 300, 50, 100, 1, "stopped", options={"optimizer.lr": 0.1}, data="/there")
    return str(first), str(second)


def test_several_runs_show_only_the_latest_options_that_differ(sweep, tmp_path, capsys):
    found = fields(capsys, sweep[0], "--price=1", sweep[1])
    assert found["differences"] == {"optimizer.lr": [6e-4, 0.1], "global_batch": [16, 32]}
    assert found["runs"] == [{"run": run, **fields(capsys, run, "--price=1")} for run in sweep]
    main(["status", *sweep])
    headings, first, _ = (re.split("  +", line) for line in capsys.readouterr().out.splitlines())
    assert dict(zip(headings, first, strict=True)) == {
        "run": sweep[0],
        "--optimizer.lr": "0.0006",
        "--global-batch": "16",
        "state": "finished",
        "step": "100",
        "budget": "100 steps",
        "tokens seen": "204,800",
        "loss": "1.5000",
    }
    assert main(["status", *sweep, str(tmp_path / "typo")]) == 2


def test_other_data_and_another_tokenizer_are_pointed_out(sweep, tmp_path, capsys):
    other = new_run(tmp_path / "other", tokenizer="another")
    mix = [{"data": name, "weight": 0.5, "fingerprint": name} for name in ("tales", "code")]
    add_generation(other, 0, 0, 9, 1, "finished", options={}, mix=mix)
    main(["status", sweep[0], str(other)])
    text = capsys.readouterr().out
    assert "/here" in text and "tales=0.5 code=0.5" in text and "tokenizers differ" in text


def test_losses_on_different_held_out_texts_get_columns_of_their_own(tmp_path, capsys):
    runs = [new_run(tmp_path / name) for name in "abc"]
    for loss, (run, text) in enumerate(zip(runs, (b"same", b"other", b"same"), strict=True), 1):
        run.folder.publish("held-out.jsonl", text)
        add_generation(run, 0, 0, 9, 1, "finished")
        run.generations[1].beat(0, {"held_out_loss": loss})
    assert fields(capsys, *runs, "--html", tmp_path / "page")["held_out_sets"] == [*"ABA"]
    assert "Held-out loss against" not in (tmp_path / "page").read_text()
    main(["status", *map(str, runs)])
    *table, _, note = capsys.readouterr().out.splitlines()
    assert [re.split("  +", line)[-2:] for line in table] == [
        ["held-out A", "held-out B"],
        ["1.0000", "-"],
        ["-", "2.0000"],
        ["3.0000", "-"],
    ]
    assert "held-out texts differ" in note


def test_the_page_overlays_the_standing_losses_against_tokens(sweep, tmp_path, capsys):
    fields(capsys, *sweep, "--html", tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text())
    assert sweep[1] in page.text and not {"script", "img"} & {tag for tag, _ in page.tags}

    def steps(style, steps_on_the_axis):
        line = next(a["d"] for _, a in page.tags if a.get("class") == f"line {style}")
        shares = ((float(x) - LEFT) / (RIGHT - LEFT) for x in re.findall(r"[ML]([\d.]+)", line))
        return [round(share * steps_on_the_axis) for share in shares]

    assert steps("run-0", 200) == [*range(7, 100, 7)]
    assert steps("run-1", 100) == [*range(7, 50, 7), *range(57, 100, 7)]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def check(self):
        names = [tag for tag, _ in self.tags]
        assert names.count("svg") == 3 and not {"script", "img", "link"} & set(names)
        marks = [attributes["class"] for tag, attributes in self.tags if tag == "rect"]
        assert marks == ["fault", "fault", "planned"] * 3
        assert self.text.count(MARKUP) == 3 + 3 + 1  # samples, marks and the table


@pytest.fixture
def page(tmp_path, capsys):
    fields(capsys, add_history(new_run(tmp_path / "<img src=y>")), "--html", tmp_path / "page.html")
    return tmp_path / "page.html"


def test_the_page_marks_faults_and_keeps_text_as_text(page):
    Page(page.read_text()).check()


@pytest.mark.slow
def test_a_browser_reads_the_page_alike(page, tmp_path, commands):
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)]
    flags += [f"--user-data-dir={tmp_path}/profile", *["--no-sandbox"] * (os.geteuid() == 0)]
    output = commands.run(need("chromium"), *flags, "--dump-dom", page.as_uri())
    Page(output[output.index("<html") :]).check()


def test_watch_outlasts_a_restart_and_ends_with_the_run(tmp_path, capsys, monkeypatch):
    run = new_run(tmp_path)
    add_generation(run, 0, 0, 100, 2, "interrupted")
    restarts = [lambda: add_generation(run, 120, 100, 200, 1, "finished")]
    monkeypatch.setattr(time, "sleep", lambda _: restarts and restarts.pop()())
    monkeypatch.setattr(Pulse.__init__, "__defaults__", (time.sleep, 0.0))
    assert main(["status", str(run), "--watch", "--json"]) == 0
    seen = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(each["state"], each["step"]) for each in seen] == [("lost", 0), ("finished", 200)]


@pytest.mark.parametrize(
    ("outcome", "state"),
    [(None, "lost"), ("interrupted", "lost"), ("signalled", "stopped"), ("failed", "failed")],
)
def test_a_check_fails_with_one_line(tmp_path, capsys, outcome, state):
    add_generation(run := new_run(tmp_path / "run"), 0, 0, 57, 1, outcome, "why\nnot")
    assert main(["status", str(run), "--check"]) == 1
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith(f"{run}: {state} ")
    assert main(["status", str(tmp_path / "none"), "--check"]) == 1
    add_generation(run, 90, 0, 60, 1, "finished")
    assert main(["status", str(run), "--check"]) == 0 and not capsys.readouterr().out


@contextmanager
def beating(generation, skew_s):
    """As a leader does whose clock is off by so much."""

    def lead():
        while not over.wait(0.01) and "stop" not in generation.requests():
            beat = {"step": 7, "time": time.time() + skew_s}
            generation.folder.publish_json("heartbeat-0.json", beat, durable=False)
        if not over.is_set():
            generation.record_end(0, "stopped", "asked", 7)

    over, leader = threading.Event(), threading.Thread(target=lead, daemon=True)
    leader.start()
    wait_for(generation.heartbeats, "the first heartbeat")
    yield
    over.set()
    leader.join()


@pytest.mark.parametrize("skew_s", [-300, 0, 300])
def test_status_and_stop_compare_no_clocks(tmp_path, capsys, skew_s):
    run = new_run(tmp_path)
    with beating(run.generations.claim(1, {"members": ["host"]}), skew_s):
        pass
    assert fields(capsys, run)["state"] == "lost"
    with beating(run.generations.claim(2, {"members": ["host"], "peer_timeout": 60}), skew_s):
        assert fields(capsys, run)["state"] == "running"
        assert main(["status", str(run), "--check"]) == 0
        assert main(["stop", str(run)]) == 0
    assert capsys.readouterr().out == "stopped at step 7, with no snapshot\n"


@pytest.mark.parametrize("outcome", [None, "signalled", "interrupted", "failed"])
def test_a_run_whose_nodes_are_between_generations_is_running(tmp_path, capsys, outcome):
    run = new_run(tmp_path)
    add_generation(run, 0, 0, 100, 2, outcome, peer_timeout=0.5)
    with Launches(run).attend("node"):
        wait_for(Launches(run).beats, "the node to sign on")
        found = fields(capsys, run)
        assert main(["status", str(run), "--check"]) == 1
    assert (found["state"], found["waiting_for_nodes"]) == ("running", True)


def test_a_run_has_failed_once_no_launch_is_left_to_restart_it(tmp_path, capsys):
    run = new_run(tmp_path)
    add_generation(run, 0, 0, 100, 2, "failed", heartbeat_interval=0.1, peer_timeout=0)
    (run.folder / "launches").publish_json("killed.json", {})
    assert fields(capsys, run)["state"] == "failed"


def test_stop_follows_a_job_that_regroups(tmp_path, capsys):
    run = new_run(tmp_path)
    record = {"members": ["host"], "peer_timeout": 3600}
    first = run.generations.claim(1, record)

    def beat_once():
        wait_for(first.requests, "the request")
        first.beat(0, {})

    threading.Thread(target=beat_once, daemon=True).start()
    assert main(["stop", str(run), "--timeout=0"]) == 1
    (tmp_path / "generations/000001/stop").unlink()

    def regroup_and_obey():
        wait_for(first.requests, "the first request")
        second = run.generations.claim(2, record)
        wait_for(second.requests, "the second request")
        second.record_end(0, "stopped", "asked", 12)

    threading.Thread(target=regroup_and_obey, daemon=True).start()
    assert main(["stop", str(run)]) == 0
    assert capsys.readouterr().out == "stopped at step 12, with no snapshot\n"


def test_stop_says_when_nothing_was_training(tmp_path, capsys):
    run = new_run(tmp_path)
    add_generation(run, 0, 0, 100, 2, None)
    assert main(["stop", str(run)]) == 0
    assert "it was not training: all its workers vanished" in capsys.readouterr().out
    assert run.generations[1].requests() == {"stop"}


@pytest.mark.parametrize("has_begun", [False, True])
def test_stop_ends_waiting_nodes_and_gives_up_on_dead_ones(
    tmp_path, capsys, monkeypatch, has_begun
):
    monkeypatch.setattr("elastic_gpt.run.generations.HEARTBEAT_INTERVAL_S", 0.2)
    run = new_run(tmp_path) if has_begun else Run(str(tmp_path))
    launches = Launches(run)
    (run.folder / "launches").publish_json("killed.json", {})

    def wait_for_nodes():
        with launches.attend("node") as asked:
            asked.wait(60)

    threading.Thread(target=wait_for_nodes, daemon=True).start()
    wait_for(lambda: len(launches.beats()) == 2, "the node to sign on")
    assert main(["stop", str(run), "--timeout=30"]) == 0
    assert "ended 1 waiting node\nno answer from 1 " in capsys.readouterr().out
    assert not launches.beats()


def test_a_request_that_a_dead_node_never_read_does_not_stop_its_next_launch(tmp_path):
    launches = Launches(Run(str(tmp_path)))
    with launches.attend("node"):
        names = wait_for(launches.beats, "the node to sign on")
    (tmp_path / "launches" / f"{min(names)}.stop").touch()
    with launches.attend("node") as asked:
        wait_for(launches.beats, "the node to sign on again")
    assert not asked.is_set()
