"""A bucket for a job's nodes, which can be down for some of them while the test still reads it."""

import re
import secrets
from contextlib import ExitStack

from werkzeug.wrappers import Response

from benchmarks.s3 import S3Server
from tests.storage.servers import Link

_UNAVAILABLE = "<Error><Code>ServiceUnavailable</Code><Message>try again</Message></Error>"


class SharedBucket(ExitStack):
    """Nodes reach it at `address`. The server tells them apart by their dummy key ids."""

    def __init__(self, address):
        super().__init__()
        self.down_for = set()  # key ids
        self.refuses = lambda request: False  # sees every request of a node that is not shut out
        self._address = address

    def __enter__(self):
        server = self.enter_context(S3Server())
        server.quirk = self._answer
        self._link = self.enter_context(Link(server.port, self._address))
        self.url = server.make_bucket(f"bucket-{secrets.token_hex(4)}")
        self.own_variables = server.variables()
        return self

    def variables(self, key_id):
        """A node's environment."""
        return {
            "AWS_ENDPOINT_URL": f"http://{self._address}:{self._link.port}",
            "AWS_ACCESS_KEY_ID": key_id,
            "no_proxy": self._address,
        }

    def _answer(self, request):
        key_id = re.search(r"Credential=([^/]+)", request.headers["Authorization"])[1]
        is_node = key_id != self.own_variables["AWS_ACCESS_KEY_ID"]
        if is_node and (key_id in self.down_for or self.refuses(request)):
            return Response(_UNAVAILABLE, 503)
        return None
