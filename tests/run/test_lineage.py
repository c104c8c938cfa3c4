import shutil

import pytest

from elastic_gpt.run.folder import Description, Run
from elastic_gpt.run.generations import Replaced
from elastic_gpt.run.lineage import Lineage, Vanished


@pytest.fixture
def run(tmp_path):
    return Run(str(tmp_path / "run"))


@pytest.fixture
def lineage(run):
    def make(*groups):
        made = Lineage(run)
        made.add(groups)
        return made

    return make


def test_a_claim_by_a_leader_that_died_unheard_is_stepped_over(lineage):
    assert lineage("first").claim("first", {}).number == 1
    survivor = lineage("first", "second")
    survivor.check(1, era=0)
    assert survivor.claim("second", {}).number == 2


def test_any_member_gets_the_one_generation_of_its_group(lineage):
    leader, rescuer = lineage("first"), lineage("first")
    assert [own.claim("first", {}).number for own in (leader, leader, rescuer)] == [1, 1, 1]


def test_of_two_sides_of_a_partition_one_has_the_run_and_the_other_may_only_save(lineage):
    lineage("whole").claim("whole", {})
    left, right = lineage("whole", "left"), lineage("whole", "right")
    left.claim("left", {})
    for attempt in (lambda: right.claim("right", {}), lambda: right.check(1, era=0)):
        with pytest.raises(Replaced):
            attempt()
    right.check(1, era=0, may_be_overtaken=True)
    left.claim("left", {}).record_end(0, "finished", "it reached 9 steps", 9)
    with pytest.raises(Replaced, match="has ended"):
        right.check(1, era=0, may_be_overtaken=True)


def test_a_slow_claim_for_an_old_group_does_not_overtake_the_new_one(lineage):
    both = lineage("old", "new")
    both.claim("new", {})
    for slow in (both, lineage("old", "new")):
        with pytest.raises(Replaced):
            slow.claim("old", {})


def test_a_claim_that_was_stepped_over_while_it_stalled_is_no_claim(run, lineage):
    run.generations.claim(2, {"group": "rival", "era": 0})
    with pytest.raises(Replaced):
        lineage("stalled").claim("stalled", {})


def test_a_claim_that_another_has_written_over_is_lost(run, lineage):
    ours = lineage("ours")
    ours.claim("ours", {}).folder.publish_json("start.json", {"group": "rival", "era": 0})
    with pytest.raises(Replaced):
        ours.check(1, era=0)


def test_a_write_from_before_a_rollback_is_refused_even_once_the_worker_has_the_run_again(
    run, lineage
):
    worker = lineage("before")
    worker.claim("before", {})
    run.generations.claim(2, {"job": "rollback"})
    run.generations.claim(3, {"group": "after", "era": 3})
    worker.add(["after"])
    worker.adopt("", era=3, generation=3)
    worker.check(3, era=3)
    with pytest.raises(Replaced):
        worker.check(1, era=0, may_be_overtaken=True)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_nothing_is_claimed_or_written_in_place_of_a_run_that_is_gone(run, lineage, is_replaced):
    def create(at):
        run.write_description(Description("toy", {}, [], "data", "fingerprint", created=at))

    create(1.0)
    old = lineage("old")
    old.run_id = run.description.run_id
    old.claim("old", {})
    shutil.rmtree(str(run))
    if is_replaced:
        create(2.0)
    old.add(["next"])
    for attempt in (lambda: old.claim("next", {}), lambda: old.check(1, 0, may_be_overtaken=True)):
        with pytest.raises(Vanished):
            attempt()
    assert run.generations.latest_number() == 0


def test_a_restarted_worker_misses_the_run_but_a_script_may_delete_its_own(
    run, tmp_path_factory, monkeypatch
):
    note = tmp_path_factory.mktemp("agent") / "note"
    run.write_description(Description("toy", {}, [], "data", "fingerprint"))
    Lineage(run, note).adopt(run.description.run_id, era=1, generation=1)
    with monkeypatch.context() as patch:
        patch.setattr("os.getpid", lambda: -1)
        restarted = Lineage(run, note)
    restarted.check_run()
    shutil.rmtree(str(run))
    with pytest.raises(Vanished):
        restarted.check_run()
    Lineage(run, note).check_run()


def test_a_run_that_is_deleted_during_a_check_is_gone_and_not_outdated(run, lineage, monkeypatch):
    """An outdated worker restarts, and would begin a new run in the empty folder."""
    run.write_description(Description("toy", {}, [], "data", "fingerprint", created=1.0))
    ours = lineage("ours")
    ours.adopt(run.description.run_id, era=1, generation=0)
    ours.claim("ours", {})

    def read_and_delete():
        monkeypatch.undo()
        found = run.read_id()
        shutil.rmtree(str(run))
        return found

    monkeypatch.setattr(run, "read_id", read_and_delete)
    with pytest.raises(Vanished):
        ours.check(1, era=1)
