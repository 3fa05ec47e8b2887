"""Keeps the secrets in URIs out of anything that is shown or stored."""

import re
from urllib.parse import quote, unquote

MASK = "***"
_IN_QUERY = r"[?&;][\w-]*(?:password|passwd|pwd|token|secret|key|sig|signature|credential)=([^&;\s]+)"
# A user name may hold "@" or "/". For a web server, one with no password is a token.
_SECRET = r"(?<=://)(?!/)[^:{space}]*:([^{space}]+)(?=@)|(?:(?<=http://)|(?<=https://))([^:/\s]+)(?=@)|" + _IN_QUERY
_IN_TEXT, _IN_URI = (re.compile(_SECRET.format(space=space), re.IGNORECASE) for space in (r"\s", r"\n"))


def _hidden(match: re.Match[str]) -> str:
    return match[0].removesuffix(match[match.lastindex or 0]) + MASK


def secrets_of_uris(text: str) -> set[str]:
    return {match[match.lastindex or 0] for match in _IN_TEXT.finditer(text)} if "://" in text else set()


def masked(text: str, *uris: str | None) -> str:
    """`text` without the secrets of the URIs in it, nor those of `uris` wherever they appear."""
    for uri in filter(None, uris):
        text = text.replace(uri, _IN_URI.sub(_hidden, uri))
        for match in _IN_URI.finditer(uri):
            secret = match[match.lastindex or 0]
            # A driver that misreads an unescaped "@" or "/" quotes a part of the password as a host or a port.
            for form in (secret, unquote(secret), quote(secret, safe=""), *re.split("[@/:?#]", secret)):
                text = re.sub(rf"(?<!\w){re.escape(form)}(?!\w)", MASK, text) if form else text
    return _IN_TEXT.sub(_hidden, text)
