"""From a path or URL to the file system behind it."""

import os
import re
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from elastic_gpt.errors import UserError
from elastic_gpt.storage.known_hosts import host_key_options
from elastic_gpt.storage.redaction import BUCKET_SCHEMES, password_in, redact


def scheme_of(url: str) -> str:
    """Empty for a plain path, and for a chain of protocols."""
    match = re.match(r"([\w+]+)://", url)
    return match[1] if match and "::" not in url.replace("[::", "") else ""


def last_name(url: str) -> str:
    """The name of a file or folder, without its place."""
    return url.rstrip("/").rpartition("/")[2]


def resolve(url: str | os.PathLike[str], **options: Any) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system behind a path or URL, and the path within it."""
    url = os.fspath(url)
    if not url:
        raise UserError("a path or URL is empty; check the variable that should hold it")
    if "://" not in url:  # fsspec would read "::" in a plain path as a chain of protocols
        return LocalFileSystem(), os.path.abspath(os.path.expanduser(url))
    _check_login(url)
    try:
        filesystem, path = fsspec.core.url_to_fs(url, **options, **host_key_options(url))
    except Exception as error:
        raise UserError(f"cannot open {redact(url)}: {redact(str(error))}") from None
    return filesystem, path


def _check_login(url: str) -> None:
    """A library would take such a password for a bucket or a port, and quote it in its error."""
    password = password_in(url)
    if password is None:
        return
    if re.search(rf"\b({'|'.join(BUCKET_SCHEMES)})://[^/:]*:", url):
        raise UserError(
            f"the URL of {redact(url)} cannot hold credentials; give them in the environment, "
            "as in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    if re.search(r"[/?#\[\]\s]", password):
        raise UserError(
            f"the password in the URL of {redact(url)} has a character that a URL cannot hold "
            "there; log in with a key, or put the password into fsspec's configuration"
        )
