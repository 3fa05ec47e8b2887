"""What both tools are asked to do."""

from typing import NamedTuple


class Task(NamedTuple):
    title: str
    checkpoint: str
    beams: int
    is_speech: bool
    scored_rows: int
    timed_rows: int

    @property
    def model_name(self) -> str:
        return self.checkpoint.split("/")[1]


TASKS = {
    "greedy": Task("t5-small, greedy", "google-t5/t5-small", 1, False, 200, 24),
    "beams": Task("t5-small, four beams", "google-t5/t5-small", 4, False, 200, 12),
    "speech": Task("whisper-base, greedy", "openai/whisper-base", 1, True, 64, 3),
}
MOST_TOKENS = 96  # new ones, for one sentence
