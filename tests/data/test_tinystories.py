"""Downloads, from a local server that stands in for the Hub."""

import hashlib

import pytest

from elastic_gpt import cli
from elastic_gpt.data import tinystories
from elastic_gpt.data.sources import read_documents
from elastic_gpt.data.tinystories import TRAIN, VALID, fetch_training, fetch_validation
from elastic_gpt.errors import Error
from tests.data.corpus import as_text, make_documents

STORIES = make_documents(2000)
FILES = {TRAIN: as_text(STORIES).encode(), VALID: as_text(make_documents(1500, seed=1)).encode()}
READ = 64 << 10  # a broken connection loses at most the read that was under way


@pytest.fixture(autouse=True)
def hub(web, monkeypatch):
    web.files.update(FILES)
    for name, data in FILES.items():
        known = (len(data), hashlib.sha256(data).hexdigest())
        monkeypatch.setitem(tinystories.SIZE_AND_SHA256, name, known)
    monkeypatch.setattr(tinystories, "SAMPLE_BYTES", 10_000)


def test_a_file_is_fetched_once_with_progress(web):
    reports = []
    for _ in range(2):
        assert fetch_validation(lambda *report: reports.append(report)).read_bytes() == FILES[VALID]
    assert len(web.requests) == 1
    assert reports[-1] == (f"downloading {VALID}", len(FILES[VALID]), len(FILES[VALID]))


def test_a_broken_download_resumes_at_once_and_in_a_later_run(web):
    web.cuts = [READ, READ, 0]
    with pytest.raises(Error, match="run the command again"):
        fetch_validation()
    assert fetch_validation().read_bytes() == FILES[VALID]
    starts = [int(wanted.removeprefix("bytes=").partition("-")[0]) for wanted in web.requests]
    assert starts == [0, READ, 2 * READ, 2 * READ]


def test_a_server_without_ranges_starts_over(web):
    web.knows_ranges, web.cuts = False, [READ]
    assert fetch_validation().read_bytes() == FILES[VALID]


@pytest.mark.parametrize(
    ("served", "message"),
    [(FILES[VALID].upper(), "wrong SHA-256"), (b"<html>", "has 6 bytes"), (None, "status 404")],
    ids=["changed", "a login page", "missing"],
)
def test_a_wrong_file_is_not_kept(web, served, message):
    web.files[VALID] = served
    with pytest.raises(Error, match=message):
        fetch_validation()
    web.files.update(FILES)
    assert fetch_validation().read_bytes() == FILES[VALID]


def test_a_server_that_is_down(web):
    web.shutdown()
    web.server_close()
    with pytest.raises(Error, match=r"no connection.*HF_ENDPOINT"):
        fetch_validation()


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_the_sample_has_only_whole_stories(web, knows_ranges):
    web.knows_ranges = knows_ranges
    count = FILES[TRAIN][:10_000].count(b"<|endoftext|>")
    assert list(read_documents([str(fetch_training())])) == STORIES[:count]


def test_the_command(tmp_path, capsys):
    assert cli.main(["prepare", "tinystories", "--full", "--out", str(tmp_path / "data")]) == 0
    printed = capsys.readouterr().out
    assert "train: 2,000 documents" in printed
    assert "valid: 1,500 documents" in printed
