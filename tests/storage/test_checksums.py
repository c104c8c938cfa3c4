"""botocore's optional checksums, which the S3 gateways of GCS and others refuse."""

import os

import fsspec
import pytest
from werkzeug.wrappers import Response

from elastic_gpt.errors import StorageError
from elastic_gpt.storage import Folder, s3

REFUSAL = "<Error><Code>SignatureDoesNotMatch</Code><Message>Invalid argument.</Message></Error>"


def like_gcs(request):
    words = " ".join([*request.headers.keys(), request.headers.get("Content-Encoding", "")]).lower()
    if any(word in words for word in ("checksum", "x-amz-trailer", "aws-chunked")):
        return Response(REFUSAL, 403)
    return None


@pytest.fixture
def configure(server, bucket, tmp_path, monkeypatch):
    """Gives a setting in one of the ways that there are."""
    server.quirk = like_gcs
    monkeypatch.setenv("AWS_CONFIG_FILE", str(file := tmp_path / "config"))

    def give(way, name, value):
        if way.startswith("AWS_"):
            monkeypatch.setenv(way, value)
        elif way in ("default", "services"):
            section = "services = own\n[services own]\ns3 =\n  " * (way == "services")
            file.write_text(f"[default]\n{section}{name} = {value}\n")
        else:
            options = {name: value} if way == "fsspec" else {way: {name: value}}
            monkeypatch.setitem(fsspec.config.conf, "s3", options)

    return give


@pytest.mark.parametrize(
    "way",
    ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "default", "services", "fsspec", "client_kwargs"],
)
def test_a_custom_endpoint_gets_none(bucket, configure, monkeypatch, way):
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    configure(way, "endpoint_url", endpoint)
    folder = Folder(bucket)
    assert folder._store._fs.s3.meta.endpoint_url == endpoint  # before any request
    assert folder.claim("small", b"x") and folder.read("small") == b"x"
    folder.delete("small")
    assert folder.names() == []


def test_nor_does_an_upload_in_parts(server, bucket, configure):
    folder = Folder(bucket)
    folder._store._fs.pipe_file(f"{folder._path}/large", bytes(11 * 2**20), chunksize=5 * 2**20)
    assert folder.size("large") == 11 * 2**20
    assert any("partNumber=3" in line for line in server.requests)


@pytest.mark.parametrize("way", ["AWS_REQUEST_CHECKSUM_CALCULATION", "default", "config_kwargs"])
def test_a_users_own_setting_stands(bucket, configure, way):
    configure(way, "request_checksum_calculation", "when_supported")
    with pytest.raises(StorageError, match="Invalid argument"):
        Folder(bucket).publish("x", b"x")


def test_aws_itself_keeps_them(bucket, configure, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    session = s3.open_s3(bucket)[0]._fs.session  # which makes no request
    assert session.get_config_variable("request_checksum_calculation") == "when_supported"
