"""Lists the files that a path, a folder, a glob or a URL stands for, each of them once."""

from __future__ import annotations

import glob
import os
import stat
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Any

from elastic_gpt import storage
from elastic_gpt.data.account import Account
from elastic_gpt.data.files import File, reading
from elastic_gpt.data.remote import Chunks, RemoteFile, is_web
from elastic_gpt.errors import UserError

_VERSION_KEYS = ("blob_id", "ETag", "etag", "LastModified", "last_modified", "mtime", "created")


class Finder:
    def __init__(self, exclude: Sequence[str], account: Account) -> None:
        self._exclude = exclude
        self._used: set[str] = set()
        self._account = account
        self._chunks = Chunks()
        self._seen: set[str] = set()

    def find(self, source: str) -> list[File]:
        """The files of a folder or a glob are sorted by path."""
        name = storage.redact(source)
        self._seen = set()
        with reading(name):
            filesystem, path = storage.resolve(source)
            filesystem.invalidate_cache()
            if is_web(path):
                files = [self._file(filesystem, path, filesystem.info(path), name, "")]
            elif filesystem.exists(path):  # even if its name has a glob's characters
                files = list(self._walk(filesystem, path, name, ""))
            elif glob.has_magic(source):
                files = self._glob(filesystem, path, source)
            else:
                raise FileNotFoundError(path)
        if not files and not self._used:
            raise UserError(f"there are no files in {name}; check the path")
        return files

    def is_excluded(self, name: str, relative: str) -> bool:
        """A pattern matches the whole name, or any run of parts of the path within the source."""
        inside = f"/{relative or name.rpartition('/')[2]}/"
        for pattern in self._exclude:
            wanted = pattern.removeprefix("./").rstrip("/")
            for spelling in (wanted, wanted.replace("**/", ""), glob.escape(wanted)):
                from_the_top = "/" in spelling and not spelling.startswith("*")
                whole = from_the_top and fnmatchcase(name.removeprefix("./"), spelling)
                if whole or fnmatchcase(inside, f"*/{spelling}/*"):
                    self._used.add(pattern)
                    self._account.leave_out(name, "--exclude")
                    return True
        return False

    def unused_patterns(self) -> list[str]:
        return [pattern for pattern in self._exclude if pattern not in self._used]

    def _glob(self, filesystem: Any, path: str, source: str) -> list[File]:
        scheme = f"{source.partition('://')[0]}://" if "://" in source else ""
        if scheme:
            folder, _, leaf = path.rpartition("/")
            found = filesystem.glob(path) or filesystem.glob(f"{folder.replace('[', '[[]')}/{leaf}")
            matches = [match for match in found if not is_hidden(match.split("/")[-1])]
        else:
            path = os.path.expanduser(source)
            matches = list(_local_matches("/" if path[0] == "/" else "", path.split("/"), set()))
        # The folder that holds all matches plays the part of the source's folder.
        levels = zip(*(match.split("/")[:-1] for match in matches), strict=False)
        depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
        files: list[File] = []
        for match in sorted(matches):
            # `**` matches a folder as well as what is in it.
            if (os.path.realpath(match) if _is_local(filesystem) else match) not in self._seen:
                relative = "/".join(match.split("/")[depth:])
                files += self._walk(filesystem, match, scheme + match, relative)
        return sorted(files, key=lambda file: file.path)

    def _walk(
        self, filesystem: Any, path: str, name: str, relative: str, info: Any = None
    ) -> Iterator[File]:
        is_local = _is_local(filesystem)
        path = os.path.realpath(path) if is_local else path.rstrip("/")
        if path in self._seen:
            self._account.leave_out(name, "a second way, through a link, to what is read already")
            return
        if self.is_excluded(name, relative):
            return
        self._seen.add(path)
        if is_local:
            info = _local_info(path, name)
        elif not info or info["type"] == "link":
            info = filesystem.info(path)
        if info["type"] != "directory":
            yield self._file(filesystem, path, info, name, relative)
            return
        if is_local:
            children = dict.fromkeys(os.path.join(path, leaf) for leaf in os.listdir(path))
        else:
            children = {child["name"]: child for child in filesystem.ls(path, detail=True)}
        for child in sorted(children):
            leaf = storage.last_name(child)
            names = (f"{name.rstrip('/')}/{leaf}", f"{relative}/{leaf}".lstrip("/"))
            if is_hidden(leaf):
                self._account.leave_out(names[0], "hidden")
            elif child.rstrip("/") != path:
                yield from self._walk(filesystem, child, *names, children[child])

    def _file(self, filesystem: Any, path: str, info: Any, name: str, relative: str) -> File:
        size = info.get("size") or 0
        version = " ".join(str(info[key]) for key in _VERSION_KEYS if key in info)
        if _is_local(filesystem):
            return File(name, path, size, lambda: open(path, "rb"), relative, version)
        remote = RemoteFile(filesystem, path, size, name, self._chunks)
        return File(name, path, size, remote.open, relative, version, prefetch=remote.prefetch)


def is_hidden(leaf: str) -> bool:
    """What operating systems and Spark leave in folders."""
    return leaf.startswith(".") or leaf in ("Thumbs.db", "desktop.ini", "__MACOSX", "_SUCCESS")


def _is_local(filesystem: Any) -> bool:
    return "file" in filesystem.protocol


def _local_info(path: str, name: str) -> dict[str, Any]:
    if not (os.path.isfile(path) or os.path.isdir(path)):
        raise UserError(
            f"{name} is a pipe, a device or a broken link; save the text in a file, or leave it "
            "out with --exclude"
        )
    status = os.stat(path)
    kind = "directory" if stat.S_ISDIR(status.st_mode) else "file"
    return {"type": kind, "size": status.st_size, "mtime": status.st_mtime_ns}


def _local_matches(folder: str, parts: list[str], entered: set[tuple[str, int]]) -> Iterator[str]:
    """Like `glob.glob`, but a part that exists is no pattern, and `**` ends at a loop of links."""
    if not parts:
        yield folder.rstrip("/")
    elif not os.path.isdir(folder or "."):
        return
    elif parts[0] == "**":
        if (key := (os.path.realpath(folder), len(parts))) not in entered:
            entered.add(key)
            yield from _local_matches(folder or ".", parts[1:], entered)
            for leaf in sorted(glob.glob("*", root_dir=folder or None)):
                yield from _local_matches(os.path.join(folder, leaf), parts, entered)
    else:
        exists = not parts[0] or os.path.lexists(os.path.join(folder, parts[0]))
        for leaf in parts[:1] if exists else sorted(glob.glob(parts[0], root_dir=folder or None)):
            yield from _local_matches(os.path.join(folder, leaf), parts[1:], entered)
