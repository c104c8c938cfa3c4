import os
import secrets

import pytest

from tests.storage.servers import Link, SftpServer


@pytest.fixture
def server():
    from benchmarks.s3 import S3Server

    with S3Server() as server:
        yield server


@pytest.fixture
def link(server):
    with Link(server.port) as link:
        yield link


@pytest.fixture
def bucket(request, server, monkeypatch):
    """The URL of an empty bucket in `server`, behind `link` if the test uses that."""
    import s3fs

    port = request.getfixturevalue("link").port if "link" in request.fixturenames else None
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in server.variables(port).items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    yield server.make_bucket(f"bucket-{secrets.token_hex(4)}")
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def sftp(tmp_path, monkeypatch):
    import paramiko

    monkeypatch.setenv("HOME", str(tmp_path))  # or the client would offer this user's keys
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    with SftpServer(tmp_path / "served") as server:
        with paramiko.Transport(("127.0.0.1", server.link.port)) as transport:
            transport.start_client()
            key = transport.get_remote_server_key()
        (tmp_path / ".ssh").mkdir()
        line = f"[127.0.0.1]:{server.link.port} {key.get_name()} {key.get_base64()}\n"
        (tmp_path / ".ssh" / "known_hosts").write_text(line)
        yield server
