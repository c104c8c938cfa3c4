"""The arithmetic of the benchmark of the time to a loss, and its store of finished runs."""

import math

import pytest

from benchmarks import learning, trials
from tests.training_fixtures import SMALL


@pytest.mark.parametrize("guess", [40, 290, 310, 2000])
def test_the_steps_to_a_target_are_found_from_either_side(guess):
    def bits(steps):
        return 5 - math.log(steps) / 2

    assert learning.steps_to_reach(bits(300), bits, guess) == pytest.approx(300)


def test_a_target_that_is_never_reached_gives_no_figure():
    with pytest.raises(SystemExit, match="no budget from 10 to"):
        learning.steps_to_reach(1.0, lambda steps: 2.0, 10)


@pytest.mark.parametrize(("best", "tried"), [(1, [0.5, 1, 2]), (0.25, [0.125, 0.25, 0.5, 1, 2])])
def test_a_sweep_goes_past_its_best_rate(best, tried):
    assert list(learning.sweep(lambda factor: abs(math.log(factor / best)))) == tried


def test_the_peer_counts_in_its_faster_form_and_the_median_seed_is_quoted(capsys):
    steps = {"peer": [800], "tuned": [400], "d4": [100, 900, 200]}
    rows = {name: {"budget": 1, "bits": [1.0], "steps": own} for name, own in steps.items()}
    learning.print_rows(rows, {"d4": 0.2, "the peer, eager": 1.0, "the peer, compiled": 0.5})
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.replace("|", "").split()[-3:] == ["40", "0.10", "0.20"]


@pytest.mark.slow
def test_a_finished_run_is_reused_only_for_the_same_options(story_data, tmp_path):
    def bits(recipe, seed):
        return trials.Trials(story_data, file, {}).bits_per_character(recipe, 3, seed)

    file, ours = tmp_path / "runs.jsonl", trials.Recipe("d2", SMALL)
    found = [bits(ours, 0), bits(ours, 1), bits(trials.Recipe("tiny", SMALL, is_peer=True), 0)]
    assert len(set(found)) == 3
    assert bits(ours, 0) == found[0]
    assert len(file.read_text().splitlines()) == 3
