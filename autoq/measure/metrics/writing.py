"""Writing that puts no spaces between its words, so that each character counts as one."""

import re

_BLOCKS = (
    "\u0e00-\u0fff"  # Thai, Lao and Tibetan
    "\u1000-\u109f"  # Myanmar
    "\u1780-\u17ff"  # Khmer
    "\u2e80-\u2fdf\u3005-\u3007\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"  # Han
    "\u3040-\u312f\u31f0-\u31ff\uff66-\uff9f"  # kana and bopomofo
    "\ua000-\ua4cf"  # Yi
)
UNSPACED = f"[{_BLOCKS}]"  # a pattern for one such character
_WORD = re.compile(rf"{UNSPACED}|[^\s{_BLOCKS}]+")


def words_of(text: str) -> list[str]:
    return _WORD.findall(text)


def characters_of(text: str) -> list[str]:
    """Spaces count, except beside a character whose script has none: tokenizers put them there as they decode."""
    return list(re.sub(rf"(?<={UNSPACED}) | (?={UNSPACED})", "", " ".join(text.split())))
