import errno
import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from elastic_gpt import storage
from elastic_gpt.cli import main
from elastic_gpt.errors import StorageError, UserError
from elastic_gpt.storage import Folder, redact

STORED = Path(__file__).parent / "stored" / "1"


@pytest.fixture(params=["disk", "memory", "s3"])
def folder(request, tmp_path):
    if request.param == "s3":
        return Folder(request.getfixturevalue("s3") + "/x")
    return Folder(
        tmp_path / "a b [é]" if request.param == "disk" else f"memory://{secrets.token_hex()}"
    )


def test_every_store_behaves_alike(folder):
    assert folder.names() == []
    (folder / "sub").publish("one", [b"a", memoryview(b"bc")])
    folder.publish_json("two", {"n": 2})
    assert folder.names() == ["sub", "two"]
    assert ((folder / "sub").read("one"), folder.read_json("two")) == (b"abc", {"n": 2})
    assert folder.claim("mine", b"1") and not folder.claim("mine", b"2")
    for name in ("sub", "mine", "never there"):
        folder.delete(name)
    assert folder.names() == ["two"]
    with pytest.raises(FileNotFoundError):
        folder.read("mine")


def test_one_of_many_claims_wins(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda n: Folder(tmp_path).claim("x", b"%d" % n), range(8))) == 1


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Folder(tmp_path).publish("x", b"old")
    monkeypatch.setattr(os, "fsync", full)
    monkeypatch.setattr(storage, "RETRY_DELAYS_S", (0,))
    with pytest.raises(StorageError, match=r"cannot write .*/x: No space left"):
        Folder(tmp_path).publish("x", b"new")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("x", b"old")]


def test_patience_outlasts_an_outage(tmp_path, monkeypatch, capsys):
    outcomes = [OSError(errno.EIO, "down")] * 5

    def listdir(path):
        if outcomes:
            raise outcomes.pop()
        return ["x"]

    monkeypatch.setattr(os, "listdir", listdir)
    monkeypatch.setattr(storage, "RETRY_DELAYS_S", (0,))
    assert Folder(tmp_path, patience_s=600).names() == ["x"]
    assert capsys.readouterr().err.count("down; trying for up to 600 s") == 1


def test_credentials_are_removed(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "very-secret")
    text = "sftp://me:p@ss@host/run and https://host/x?sig=abc&k=1 and very-secret"
    assert redact(text) == "sftp://host/run and https://host/x and $AWS_SECRET_ACCESS_KEY"


@pytest.mark.parametrize("url", ["", "nosuch://me:hidden@place"])
def test_a_bad_url_is_the_users_mistake(url):
    with pytest.raises(UserError) as caught:
        Folder(url)
    assert "hidden" not in str(caught.value)


@pytest.mark.parametrize("folder", ["disk", "s3"], indirect=True)
def test_a_check_for_writing_leaves_nothing_behind(folder):
    (folder / "new" / "deeper").check_writable("--out")
    assert folder.names() == []


@pytest.mark.parametrize(
    "words",
    [
        ["prepare", __file__, "--out"],
        ["export", f"{STORED}/run", "--to"],
        ["launch", "--data", f"{STORED}/data", "--device", "cpu", "--out"],
    ],
    ids=lambda words: words[0],
)
def test_a_read_only_folder_is_a_mistake_that_names_its_flag(words, tmp_path, monkeypatch, capsys):
    def refuse(*_):  # root ignores permissions
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(storage, "_publish_on_disk", refuse)
    assert main([*words, str(tmp_path / "new")]) == 2
    assert f"Read-only file system; {words[-1]} must be" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()
