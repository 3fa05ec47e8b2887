"""What a run announces. The search knows nothing of who is listening."""

from collections.abc import Sequence

from autoq.search.trial import Trial


class Listener:
    def phase(self, text: str) -> None:
        """The run has moved on to this."""

    def note(self, text: str) -> None:
        """Something that the user should know."""

    def trial(self, trial: Trial, done: int, most: int, seconds_left: float) -> None:
        """A trial has finished."""


class Listeners(Listener):
    """Passes announcements on, and keeps the notes for the report."""

    def __init__(self, listeners: Sequence[Listener] = ()) -> None:
        self.members = list(listeners)
        self.notes: list[str] = []

    def phase(self, text: str) -> None:
        for listener in self.members:
            listener.phase(text)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            for listener in self.members:
                listener.note(text)

    def trial(self, trial: Trial, done: int, most: int, seconds_left: float) -> None:
        for listener in self.members:
            listener.trial(trial, done, most, seconds_left)
