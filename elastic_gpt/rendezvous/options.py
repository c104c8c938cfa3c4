"""The `etcd3` backend's endpoints and `--rdzv-conf` options."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlsplit

from elastic_gpt.errors import UserError

_SECONDS = ("lease", "last_call_timeout", "connect_timeout", "join_timeout", "stop_timeout")
_FILES = ("cacert", "cert", "key", "password_file")
_WORDS = ("protocol", "user", "password", "etcd_prefix")


@dataclass(frozen=True)
class Endpoint:
    protocol: str
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Options:
    """Fields from `lease` on are `--rdzv-conf` options, named as on the stock backend if it has
    them. Times are in seconds."""

    endpoints: tuple[Endpoint, ...]
    job: str
    min_nodes: int
    max_nodes: int
    local_addr: str | None = None
    lease: float = 4
    last_call_timeout: float = 1
    connect_timeout: float = 5
    join_timeout: float = math.inf
    stop_timeout: float = 90
    etcd_prefix: str = "/elastic_gpt/rendezvous"
    cacert: str | None = None
    cert: str | None = None
    key: str | None = None
    user: str | None = None
    password: str | None = field(default=None, repr=False)

    @classmethod
    def parse(
        cls,
        endpoints: str,
        job: str,
        min_nodes: int,
        max_nodes: int,
        conf: Mapping[str, object],
        local_addr: str | None = None,
    ) -> Self:
        # torchrun adds timeout=900 to every job. Obeying it would end spares after 15 minutes.
        values = {name: _value(name, str(conf[name])) for name in conf if name != "timeout"}
        if path := values.pop("password_file", None):
            values["password"] = Path(path).read_text().rstrip("\r\n")
        tls = "cacert" in values or "cert" in values
        protocol = values.pop("protocol", "https" if tls else "http")
        parsed = tuple(_endpoint(text.strip(), protocol) for text in endpoints.split(","))
        return cls(parsed, job, min_nodes, max_nodes, local_addr, **values)

    def __post_init__(self) -> None:
        if self.lease < 2 or self.lease % 1 != 0:
            raise UserError("--rdzv-conf lease must be a whole number of seconds, 2 or more")
        if self.key and not self.cert:
            raise UserError("--rdzv-conf key needs cert, the client certificate that it belongs to")
        if bool(self.user) != bool(self.password):
            raise UserError("--rdzv-conf needs both user and password (or password_file) to log in")

    @property
    def key_prefix(self) -> str:
        """Quoting the id keeps job `a/b` out of the range of job `a`."""
        return f"{self.etcd_prefix.rstrip('/')}/{quote(self.job, safe='')}/"


def _value(name: str, text: str) -> Any:
    if name in _SECONDS:
        try:
            if float(text) >= 0:
                return float(text)
        except ValueError:
            pass
        raise UserError(f"--rdzv-conf {name} must be a number of seconds, not {text!r}")
    if name in _FILES:
        try:
            open(text).close()
        except OSError as error:
            raise UserError(f"--rdzv-conf {name}: cannot read {text}: {error.strerror}") from None
    elif name not in _WORDS:
        known = ", ".join(sorted(_SECONDS + _FILES + _WORDS))
        raise UserError(f"etcd3 has no --rdzv-conf option {name!r}; it has {known}")
    return text


def _endpoint(text: str, default_protocol: str) -> Endpoint:
    try:
        url = urlsplit(text if "://" in text else f"{default_protocol}://{text}")
        if url.hostname and url.scheme in ("http", "https"):
            return Endpoint(url.scheme, url.hostname, url.port or 2379)
    except ValueError:
        pass
    raise UserError(
        f"etcd3 needs --rdzv-endpoint HOST:PORT[,HOST:PORT...] over http or https, not {text!r}"
    )
