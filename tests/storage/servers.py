"""An SFTP server, and a link that can be slow or hang. Both are on this machine."""

import asyncio
import socket
import threading
import time
from contextlib import suppress


class Link:
    """A TCP proxy to `port`. While it hangs, connections stay open and nothing moves."""

    def __init__(self, port, address="127.0.0.1"):
        self.bytes_per_s = None
        self.hang_after_bytes = None  # counted down in both directions
        self._target, self._sockets = port, []
        self._listener = socket.create_server((address, 0))
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)  # it is no store
        self.port = self._listener.getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.hang_after_bytes = None
        self.drop_connections()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def drop_connections(self):
        while self._sockets:
            with self._sockets.pop() as each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self._target))
                self._sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target):
        with suppress(OSError):
            while data := source.recv(2**15):
                while (left := self.hang_after_bytes) is not None and left <= 0:
                    time.sleep(0.05)
                if left is not None:
                    self.hang_after_bytes = left - len(data)
                if self.bytes_per_s:
                    time.sleep(len(data) / self.bytes_per_s)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)


class SftpServer:
    def __init__(self, root):
        self.root = root
        self._loop = asyncio.new_event_loop()

    def __enter__(self):
        self.root.mkdir()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._server = asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()
        self.link = Link(self._server.get_port()).__enter__()
        self.url = f"sftp://me:pass-word@127.0.0.1:{self.link.port}"
        return self

    def __exit__(self, *exception):
        self.link.__exit__()
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result(60)
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _close(self):
        self._server.close()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=5)

    async def _listen(self):
        import asyncssh

        class Login(asyncssh.SSHServer):
            def password_auth_supported(self):
                return True

            def validate_password(self, username, password):
                return (username, password) == ("me", "pass-word")

        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=Login,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=bytes(self.root)),
        )
