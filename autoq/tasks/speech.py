"""Speech recognition, by a model that generates its text or by one with a CTC head."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.signal import resample_poly

from autoq.config import Config
from autoq.errors import InputError, one_line, require
from autoq.measure.metrics.scoring import Scoring
from autoq.measure.metrics.texts import Cer, Wer
from autoq.models.batches import REFERENCES, column
from autoq.models.transformers.decoding import generate
from autoq.tasks import media
from autoq.tasks.base import Row, Template
from autoq.tasks.hub import Checkpoint
from autoq.tasks.text_to_text import label_ids
from autoq.tasks.tokens import RowTask


def _transcripts(tokenizer: Any, output: Any) -> list[str]:
    """Of a model with a CTC head."""
    return [tokenizer.decode(row) for row in output["logits"].argmax(-1)]


class _CtcWer(Wer):
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def texts(self, output: Any) -> list[str]:
        return _transcripts(self._tokenizer, output)


class _CtcCer(_CtcWer, Cer):
    pass


def _has_ctc(checkpoint: Checkpoint) -> bool:
    return checkpoint.architecture.endswith("ForCTC")


class SpeechRecognition(RowTask):
    processor_class = "AutoProcessor"
    endings = ("ForCTC", "ForSpeechToText")
    batch_size = 4
    structured_inputs = True
    template = Template(
        "audio: audio  # the column of sounds or their paths\nlabel: label  # what is said; null if you have none",
        latency="{batch_size: 1, new_tokens: 16}",
    )

    @classmethod
    def fits(cls, checkpoint: Checkpoint) -> bool:
        listens = "feature_extractor_type" in (checkpoint.settings("preprocessor_config.json") or {})
        listens = listens or "feature_extractor" in (checkpoint.settings("processor_config.json") or {})
        writes = listens and checkpoint.config.is_encoder_decoder and not hasattr(checkpoint.config, "num_queries")
        return super().fits(checkpoint) or (writes and "Vision" not in checkpoint.architecture)

    @classmethod
    def template_for(cls, checkpoint: Checkpoint) -> Template:
        return cls.template._replace(latency="{batch_size: 1}") if _has_ctc(checkpoint) else cls.template

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        if config.latency.sequence_length or config.latency.prompt_tokens:
            raise InputError("latency: sounds have their own lengths, so leave out sequence_length and prompt_tokens")
        if not hasattr(self.processor, "feature_extractor"):
            raise InputError(f'model.huggingface: "{checkpoint.name}" has no processor for sounds')
        self.ctc, self.extractor = _has_ctc(checkpoint), self.processor.feature_extractor
        self.model_class = "AutoModelForCTC" if self.ctc else "AutoModelForSpeechSeq2Seq"  # type: ignore[misc]
        if not hasattr(self.extractor, "n_samples"):  # Whisper pads all sounds alike; others would hear the padding
            self.size = 1

    def input_columns(self) -> list[str]:
        return [self.data.audio]

    def metric(self) -> str:
        return "wer"

    def own_metrics(self) -> dict[str, Scoring]:
        return {"wer": _CtcWer(self.tokenizer), "cer": _CtcCer(self.tokenizer)} if self.ctc else {}

    def read(self, split: str) -> list[Row]:
        rows = self.table(split, self.data.label is not None, optional_label=split == "calibration")
        return [media.located(self.path(split), row) for row in rows]

    def group_of(self, row: Row) -> str:
        if isinstance(sound := row.inputs[0], bytes):
            row = row._replace(inputs=(hashlib.sha256(sound).hexdigest(),))
        return super().group_of(row)

    def length(self, row: Row) -> Any:
        return len(sound) if isinstance(sound := row.inputs[0], bytes) else sound.stat().st_size

    def lengths_vary(self) -> bool:
        return not hasattr(self.extractor, "n_samples")

    def text_of(self, row: Row) -> str:
        return "" if self.ctc else row.label or ""

    def _sound(self, row: Row) -> np.ndarray:
        soundfile, wanted, file = require("soundfile", "tasks"), self.extractor.sampling_rate, media.opened(row)
        try:
            with soundfile.SoundFile(file) as sound:
                seconds, most = (
                    sound.frames / sound.samplerate,
                    getattr(self.extractor, "n_samples", 3600 * wanted) / wanted,
                )
                if not 0 < seconds <= most:
                    raise InputError(f"{row.where}: the sound lasts {seconds:.1f} s; the model takes up to {most:g} s")
                return resample_poly(sound.read(dtype="float32", always_2d=True).mean(1), wanted, sound.samplerate)
        except soundfile.SoundFileError as error:
            raise InputError(f"{row.where}: cannot read the sound{media.name_of(row)} ({one_line(error)})") from None

    def _heard(self, rows: Sequence[Row]) -> dict[str, Any]:
        padding = {} if hasattr(self.extractor, "n_samples") else {"padding": True}
        sounds, rate = [*map(self._sound, rows)], self.extractor.sampling_rate
        return dict(self.extractor(sounds, sampling_rate=rate, return_tensors="pt", **padding))

    def inputs(self, rows: Sequence[Row]) -> dict[str, Any]:
        if self.ctc or rows[0].label is None:
            return self._heard(rows)
        ids = label_ids(self.tokenizer, [row.label for row in rows])
        started = bool((ids[:, 0] == self.model_config.decoder_start_token_id).all())  # the decoder adds that itself
        return self._heard(rows) | {"labels": ids[:, int(started) :]}

    def batch(self, rows: Sequence[Row], split: str) -> dict[str, Any]:
        said = {} if rows[0].label is None else {"labels" if self.ctc else REFERENCES: column(r.label for r in rows)}
        return self.inputs(rows) | said

    def answer(self, model: Any, rows: Sequence[Row]) -> list[Any]:
        batches = map(self._heard, self.chunks(rows))
        if self.ctc:
            return [text for own in batches for text in _transcripts(self.tokenizer, model(**own))]
        ids = [row for own in batches for row in generate(model, own)]
        return [self.tokenizer.decode(own, skip_special_tokens=True).strip() for own in ids]
