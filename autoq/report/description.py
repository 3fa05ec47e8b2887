"""A description in MLflow, which autoq writes and users add to."""

from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher, get_close_matches

from autoq.report.text import markdown

_SHOWN = "mlflow.note.content"
_OURS = "autoq.description"
_LONGEST = 4900  # of a tag, in the oldest stores


def in_markdown(first: str, *rest: str) -> str:
    return "\n".join([f"**{markdown(first)}**", "", *(f"- {markdown(line)}" for line in rest)])


def _added_words(ours: str, edited: str) -> str:
    before, after = ours.replace("**", "").split(), edited.replace("**", "").split()
    changes = SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    return " ".join(word for kind, _, _, start, end in changes if kind != "equal" for word in after[start:end])


def _users_lines(shown: str, ours: str) -> Iterator[str]:
    """Their own lines, and what they added within one of autoq's."""
    lines, our_lines = shown.splitlines(), [line for line in ours.splitlines() if line]
    edited = [line for line in our_lines if line not in lines]
    for line in lines:
        if line in our_lines:
            continue
        originals = [own for own in edited if own in line] or get_close_matches(line, edited, n=1)
        if originals:
            edited.remove(originals[0])
        yield _added_words(originals[0], line) if originals else line


def described(tags: Mapping[str, str], text: str) -> dict[str, str]:
    """The tags that put `text` first, in the place of autoq's last description, and then whatever users wrote."""
    theirs = "\n".join(_users_lines(tags.get(_SHOWN, ""), tags.get(_OURS, ""))).strip("\n")
    first, *rest = text.split("\n")
    while rest and len("\n".join([first, *rest, "", theirs])) > _LONGEST:
        rest.pop()
    text = "\n".join([first, *rest]).rstrip()
    return {_SHOWN: f"{text}\n\n{theirs}".rstrip(), _OURS: text}
