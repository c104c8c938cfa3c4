"""An SFTP server is checked against known_hosts before it gets a password."""

import re
import shutil
import subprocess
import zipfile

import asyncssh
import paramiko
import pytest

from elastic_gpt.errors import StorageError, UserError
from elastic_gpt.storage import Folder, resolve

OTHER = asyncssh.generate_private_key("ssh-ed25519").export_public_key().decode().strip()


@pytest.fixture
def passwords(monkeypatch):
    """Those that have been sent."""
    sent, send = [], paramiko.Transport.auth_password

    def noting(self, user, password, **more):
        sent.append(password)
        return send(self, user, password, **more)

    monkeypatch.setattr(paramiko.Transport, "auth_password", noting)
    return sent


@pytest.fixture
def know(sftp, tmp_path):
    file = tmp_path / ".ssh" / "known_hosts"
    name, key = file.read_text().strip().split(" ", 1)
    words = {"name": name, "key": key, "other": OTHER, "port": sftp.link.port}
    words["hashed"] = paramiko.HostKeys.hash_host(name)
    return lambda text: file.write_text(text.format(**words) + "\n")


@pytest.mark.parametrize(
    "text",
    [
        "# note\n\nnonsense\n|1|x y z\n@\nelsewhere,{name} {key} a comment",
        "{hashed} {key}",
        "[127.0.?.*]:{port},!other {key}",
        "{name} {other}\n{name} {key}",
        "127.0.0.1 {key}",
        "@cert-authority * {other}\n@revoked * {other}\n{name} {key}",
    ],
)
def test_a_known_key_is_taken(sftp, know, passwords, text):
    know(text)
    assert Folder(f"{sftp.url}/run").names() == []
    assert passwords == ["pass-word"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"is not in ~/.ssh/known_hosts. If SHA256:\S{43} is .*`ssh-keyscan -p \d+ 127.0.0.1"),
        ("elsewhere {key}\n#{name} {key}", "is not in"),
        ("*,!{name},!127.0.0.1 {key}", "is not in"),
        ("@cert-authority {name} {key}", "is not in"),
        ("127.0.0.1 {other}", "is not in"),
        ("{name} {other}", "has changed .*ssh-keygen -R"),
        ("{hashed} {other}\n127.0.0.1 {key}", "has changed"),
        ("{name} {key}\n@revoked * {key}", "is revoked"),
    ],
)
def test_any_other_key_gets_no_password(sftp, know, passwords, text, message):
    know(text)
    with pytest.raises(UserError, match=message) as error:
        Folder(f"{sftp.url}/run")
    assert passwords == [] and "pass-word" not in str(error.value)


@pytest.mark.parametrize("form", ["{}", "simplecache::{}", "zip://text::{}"])
@pytest.mark.parametrize("scheme", ["sftp", "ssh"])
def test_sources_and_chains_are_checked_too(sftp, know, passwords, form, scheme):
    with zipfile.ZipFile(sftp.root / "a.zip", "w") as archive:
        archive.writestr("text", "hello")
    url = form.format(sftp.url.replace("sftp", scheme) + "/a.zip")
    know("")
    with pytest.raises(UserError, match="host key"):
        resolve(url)
    assert passwords == []
    know("{name} {key}")
    filesystem, path = resolve(url)
    assert b"hello" in filesystem.cat_file(path)


def test_each_new_connection_is_checked(sftp, know, passwords):
    folder = Folder(f"{sftp.url}/run")
    know("{name} {other}")
    sftp.link.drop_connections()
    with pytest.raises(StorageError, match="has changed"):
        folder.names()
    assert len(passwords) == 1


@pytest.fixture
def several_keys(monkeypatch):
    keys = [*map(asyncssh.generate_private_key, ("ssh-ed25519", "ecdsa-sha2-nistp256", "ssh-rsa"))]
    listen = asyncssh.listen
    monkeypatch.setattr(
        asyncssh, "listen", lambda *a, **k: listen(*a, **k | {"server_host_keys": keys})
    )
    return [key.export_public_key().decode().strip() for key in keys]


def test_the_server_is_asked_for_the_kind_of_key_that_is_known(several_keys, sftp, know):
    for number, key in enumerate(several_keys):
        know("{name} " + key)
        assert Folder(f"{sftp.url}/{number}").names() == []


@pytest.mark.skipif(not shutil.which("ssh-keyscan"), reason="OpenSSH is not installed")
@pytest.mark.parametrize("text", ["", "{hashed} {other}"])
def test_the_commands_in_the_error_mend_it(sftp, know, text):
    know(text)
    with pytest.raises(UserError) as error:
        Folder(f"{sftp.url}/run")
    for command in re.findall("`(.*?)`", str(error.value)):
        subprocess.run(command, shell=True, check=True, capture_output=True)
    assert Folder(f"{sftp.url}/run").names() == []
