"""Keeps the passwords in URIs out of anything that is shown or stored."""

import re
from urllib.parse import unquote

MASK = "***"
_PASSWORD = re.compile(r"(?<=://)[^/:@\s]*:(\S+)(?=@)|[?&;]\w*(?:password|pwd|token|secret)=([^&;\s]+)", re.IGNORECASE)


def masked(text: str, *uris: str | None) -> str:
    """`text` without the passwords of the URIs in it, nor those of `uris` wherever they appear."""
    for uri in filter(None, uris):
        for match in _PASSWORD.finditer(uri):
            password = match[1] or match[2]
            # A driver that misreads an unescaped "@" quotes the rest of the password as a host name.
            for form in (password, unquote(password), *password.split("@")[1:]):
                text = re.sub(rf"(?<!\w){re.escape(form)}(?!\w)", MASK, text) if form else text
    return _PASSWORD.sub(lambda match: match[0].removesuffix(match[1] or match[2]) + MASK, text)
