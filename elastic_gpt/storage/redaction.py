"""Keeping credentials out of what is printed or stored."""

import os
import re

BUCKET_SCHEMES = ("s3", "s3a", "gs", "gcs")
# A file with such a name is created for its owner alone, in the stores that have modes.
PRIVATE_SUFFIX = ".secret"

_SECRET_VARIABLE = re.compile("SECRET|TOKEN|PASSWORD|_KEY")
# A user's name and the colon before a password. Only buckets have no port that it could be.
_USER = rf"(?:(?:{'|'.join(BUCKET_SCHEMES)})://[^/\s:]*:|://[^/\s:\[]*:(?!\d+/))(?![:\s])"
_LOGIN_IN_TEXT = re.compile(rf"{_USER}\S*@|://[^/\s]*@")
_LOGIN_OF_URL = re.compile(rf"^[\w+]*?{_USER}(.*)@")  # in a URL alone, it may even hold spaces


def redact(text: str) -> str:
    """Remove credentials from text that is about to be printed or stored."""
    for login in (_LOGIN_OF_URL, _LOGIN_IN_TEXT):
        text = login.sub(lambda match: match[0].partition("://")[0] + "://", text)
    text = re.sub(r"(://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*", r"\1", text)
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_VARIABLE.search(name):
            text = text.replace(value, f"${name}")
    return text


def first_line(error: BaseException) -> str:
    """A library's error, made fit for a message of ours."""
    return redact(str(error)).strip().partition("\n")[0][:300]


def password_in(url: str) -> str | None:
    for link in url.split("::"):  # fsspec chains URLs so
        if match := _LOGIN_OF_URL.match(link):
            return match[1]
    return None
