"""Each task's float score on its holdout, by the field's own evaluator and without autoq's batching or metrics."""

from typing import Any

import jiwer
import sacrebleu
import soundfile
import torch
import transformers
from scipy.signal import resample_poly
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator
from sentence_transformers.sentence_transformer.evaluation import (
    EmbeddingSimilarityEvaluator,
    InformationRetrievalEvaluator,
)
from seqeval.metrics import f1_score
from torchmetrics.functional.text import squad

from autoq.config import Config
from autoq.tasks.base import Row


def _result(results: dict[str, float], ending: str) -> float:
    return next(value for name, value in results.items() if name.endswith(ending))


def similarity(config: Config, rows: list[Row]) -> float:
    evaluator = EmbeddingSimilarityEvaluator(*map(list, zip(*((*row.inputs, row.label) for row in rows), strict=True)))
    return _result(evaluator(SentenceTransformer(config.model.huggingface)), "spearman_cosine")


def retrieval_ndcg(model: Any, rows: list[Row]) -> float:
    queries, relevant = (
        {row.inputs[0]: own(row) for row in rows} for own in (lambda r: r.inputs[0], lambda r: {*r.label})
    )
    corpus = {text: text for row in rows for text in row.label}
    return _result(InformationRetrievalEvaluator(queries, corpus, relevant)(model), "ndcg@10")


def reranking(config: Config, rows: list[Row]) -> float:
    samples = [
        {"query": row.inputs[0]} | {side: [p for p, grade in row.label.items() if bool(grade) == (side == "positive")]
                                    for side in ("positive", "negative")}
        for row in rows
    ]  # fmt: skip
    return _result(
        CrossEncoderRerankingEvaluator(samples, batch_size=8)(CrossEncoder(config.model.huggingface)), "ndcg@10"
    )


def _loaded(config: Config, kind: str) -> tuple[Any, Any]:
    names = f"AutoModelFor{kind}", "AutoProcessor"
    return tuple(getattr(transformers, name).from_pretrained(config.model.huggingface) for name in names)


def tagging(config: Config, rows: list[Row]) -> float:
    (model, tokenizer), found = _loaded(config, "TokenClassification"), []
    for row in rows:
        inputs = tokenizer(list(row.inputs[0]), is_split_into_words=True, return_tensors="pt")
        ids = model(**inputs).logits[0].argmax(1).tolist()
        found.append([ids[inputs.word_ids().index(word)] for word in range(len(row.label))])
    return f1_score(
        *([[model.config.id2label[i] for i in own] for own in side] for side in ([r.label for r in rows], found))
    )


def answering(config: Config, rows: list[Row]) -> float:
    """A whole context at once, since the model has room for these."""
    (model, tokenizer), found, wanted = _loaded(config, "QuestionAnswering"), [], []
    for number, row in enumerate(rows):
        inputs = tokenizer(*row.inputs, truncation="only_second", return_tensors="pt")
        output, inside = model(**inputs), torch.tensor([side == 1 for side in inputs.sequence_ids()])
        start, end = (own[0].masked_fill(~inside, -1e9).softmax(0) for own in (output.start_logits, output.end_logits))
        first, last = divmod(int(start.outer(end).triu().tril(29).argmax()), len(start))
        text = row.inputs[1][inputs.token_to_chars(first).start : inputs.token_to_chars(last).end]
        found.append({"id": str(number), "prediction_text": text})
        wanted.append({"id": str(number), "answers": {"text": list(row.label), "answer_start": [0] * len(row.label)}})
    return float(squad(found, wanted)["f1"]) / 100


def translation(config: Config, rows: list[Row]) -> float:
    (model, tokenizer), found = _loaded(config, "Seq2SeqLM"), []
    for start in range(0, len(rows), 64):
        texts = [config.data.prefix + row.inputs[0] for row in rows[start : start + 64]]
        ids = model.generate(**tokenizer(texts, padding=True, return_tensors="pt"), max_new_tokens=256)
        found += tokenizer.batch_decode(ids, skip_special_tokens=True)
    return sacrebleu.corpus_chrf(found, [[row.label for row in rows]]).score


def speech(config: Config, rows: list[Row]) -> float:
    (model, processor), found = _loaded(config, "SpeechSeq2Seq"), []
    for sound, rate in (soundfile.read(row.inputs[0], dtype="float32") for row in rows):
        inputs = processor(resample_poly(sound, 16000, rate), sampling_rate=16000, return_tensors="pt")
        found += processor.batch_decode(model.generate(**inputs), skip_special_tokens=True)
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    return jiwer.wer(plain([row.label for row in rows]), plain(found))


EVALUATORS = {
    "sentence-similarity": similarity,
    "retrieval": lambda config, rows: retrieval_ndcg(SentenceTransformer(config.model.huggingface), rows),
    "reranking": reranking,
    "token-classification": tagging,
    "question-answering": answering,
    "text-to-text": translation,
    "speech-recognition": speech,
}
