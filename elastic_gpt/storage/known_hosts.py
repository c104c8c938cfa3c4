"""Checking an SSH server's key against `known_hosts`, before anything is sent to log in.

fsspec loads no such file, and paramiko's reader knows neither patterns nor revoked keys.
"""

import hmac
import os
import re
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
from fsspec.utils import infer_storage_options

from elastic_gpt.errors import UserError

FILES = (
    "~/.ssh/known_hosts",
    "~/.ssh/known_hosts2",
    "/etc/ssh/ssh_known_hosts",
    "/etc/ssh/ssh_known_hosts2",
)
_PORT = 22


class _Entry(NamedTuple):
    kind: str
    key: str
    marker: str
    file: str


def host_key_options(url: str) -> dict[str, Any]:
    """fsspec's options for the SSH link of a URL, if it has one. They are by protocol."""
    options = {}
    for link in re.split(r"::(?=[\w+]+://)", url):
        if (protocol := link.partition("://")[0]) in ("sftp", "ssh"):
            conf = fsspec.config.conf
            given = conf.get("sftp", {}) | conf.get("ssh", {}) | infer_storage_options(link)
            check = partial(
                _checking_transport, given["host"].lower(), int(given.get("port", _PORT))
            )
            options[protocol] = {"transport_factory": check}
    return options


def _checking_transport(host: str, port: int, *arguments: Any, **keywords: Any) -> Any:
    import paramiko

    class Transport(paramiko.Transport):
        def start_client(self, *arguments: Any, **keywords: Any) -> None:
            # A server has keys of several kinds, and shows the first that the client asks for.
            kinds = {entry.kind for entry in _entries(_name(host, port)) if not entry.marker}
            kinds = kinds or {entry.kind for entry in _entries(host)}
            offer = self.get_security_options()
            offer.key_types = sorted(
                offer.key_types, key=lambda kind: re.sub("rsa-sha2.*", "ssh-rsa", kind) not in kinds
            )
            try:
                super().start_client(*arguments, **keywords)
                _check(host, port, self.get_remote_server_key().asbytes())
            except BaseException:
                self.close()
                raise

    return Transport(*arguments, **keywords)


def _check(host: str, port: int, key: bytes) -> None:
    name, shown = _name(host, port), b64encode(key).decode()
    fingerprint = "SHA256:" + b64encode(sha256(key).digest()).decode().rstrip("=")
    own, without_port = [*_entries(name)], [*_entries(host)]
    for entry in own + without_port:
        if (entry.marker, entry.key) == ("@revoked", shown):
            raise UserError(
                f"the host key of {name} ({fingerprint}) is revoked in {entry.file}; the server "
                "needs a new one"
            )
    known = [entry for entry in own if not entry.marker]
    if any((entry.marker, entry.key) == ("", shown) for entry in known or without_port):
        return
    scan = f"`ssh-keyscan {f'-p {port} ' * (port != _PORT)}{host} >> {FILES[0]}`"
    if known:
        raise UserError(
            f"the host key of {name} has changed to {fingerprint}, so someone may be in between. "
            f"If that is the server's new key, run `ssh-keygen -R '{name}' -f {known[0].file}` "
            f"and {scan} on every node"
        )
    raise UserError(
        f"the host key of {name} is not in {FILES[0]}. If {fingerprint} is the server's key, run "
        f"{scan} on every node"
    )


def _name(host: str, port: int) -> str:
    return host if port == _PORT else f"[{host}]:{port}"


def _entries(name: str) -> Iterator[_Entry]:
    for file in map(os.path.expanduser, FILES):
        with suppress(OSError):
            for line in Path(file).read_text("utf-8", "replace").splitlines():
                words = line.split()
                marker = words.pop(0) if line.lstrip().startswith("@") else ""
                if len(words) >= 3 and not words[0].startswith("#") and _matches(words[0], name):
                    yield _Entry(words[1], words[2], marker, file)


def _matches(hosts: str, name: str) -> bool:
    if hosts.startswith("|1|"):
        with suppress(ValueError):
            salt, digest = map(b64decode, hosts[3:].split("|"))
            return hmac.digest(salt, name.encode(), "sha1") == digest
        return False

    def fits(pattern: str) -> bool:  # fnmatch would take the brackets around a host for a set
        expression = re.escape(pattern.lstrip("!")).replace(r"\*", ".*").replace(r"\?", ".")
        return bool(re.fullmatch(expression, name, re.IGNORECASE))

    fitting = list(filter(fits, hosts.split(",")))
    return bool(fitting) and not any(pattern.startswith("!") for pattern in fitting)
