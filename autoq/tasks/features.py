"""Label-free tuning of a transformers model's text embeddings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from autoq.config import Config
from autoq.measure.metrics.scoring import Scoring, columns
from autoq.measure.metrics.similarity import CentredCosine, Cosine
from autoq.measure.outputs import scored_outputs
from autoq.models.sentence_transformers import sentence_models, sentence_sources
from autoq.tasks.base import Row, Template
from autoq.tasks.hub import Checkpoint
from autoq.tasks.signatures import NUMBER, list_of
from autoq.tasks.text import TextClassification


def _embedding(output: Any, mask: Tensor) -> Tensor:
    """The model's own, or else the mean over the tokens that are not padding."""
    if "sentence_embedding" in output:
        return output["sentence_embedding"]
    return (scored_outputs(output)[0] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class _EmbeddingCosine(Cosine):
    def target(self, batch: Any, float_output: Any) -> Any:
        return batch["attention_mask"], _embedding(float_output, batch["attention_mask"])

    def rows(self, output: Any, target: Any) -> np.ndarray:
        return super().rows(_embedding(output, target[0]), [target[1]])

    def judged(self, target: Any) -> int:
        return len(self.head.outputs)  # a pooler's output is no part of the embedding


class _CentredEmbeddingCosine(_EmbeddingCosine, CentredCosine):
    def compared(self, batch: Any, output: Any) -> list[Tensor]:
        return [_embedding(output, batch["attention_mask"])]


class _TokenCosine(CentredCosine):
    """The mean cosine of each real token's output, less the mean output. Pooling would average errors away."""

    name = "token_cosine"

    def compared(self, batch: Any, output: Any) -> list[Tensor]:
        return [output["last_hidden_state"][batch["attention_mask"] != 0]]

    def target(self, batch: Any, float_output: Any) -> Any:
        return batch["attention_mask"] != 0, float_output["last_hidden_state"].clone()

    def rows(self, output: Any, target: Any) -> np.ndarray:
        (is_real, expected), mean = target, self.spreads[0].mean
        cosines = F.cosine_similarity(output["last_hidden_state"] - mean, expected - mean, dim=-1, eps=1e-30)
        return columns(cosines.clamp(-1, 1).where(is_real, 0), is_real)

    def judged(self, target: Any) -> int:
        return len(self.head.outputs)  # the others are pooled from the tokens


class FeatureExtraction(TextClassification):
    model_class = "AutoModel"
    template = Template("text: text  # the column of texts")

    @classmethod
    def fits(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.architecture.endswith("Model") and hasattr(checkpoint.config, "vocab_size")

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        self.labelled, self.answer_columns = False, [list_of(NUMBER)]

    def metric(self) -> str:
        return "centred_cosine"

    def own_metrics(self) -> dict[str, Scoring]:
        return {
            "cosine": _EmbeddingCosine(),
            "centred_cosine": _CentredEmbeddingCosine(),
            "token_cosine": _TokenCosine(),
        }

    def model(self) -> nn.Module:
        """A checkpoint of sentence-transformers brings its own pooling, default prompt and length."""
        model = super().model()
        if self.checkpoint.sentence_class != "SentenceTransformer":
            return model
        whole = self.checkpoint.sentence_model("SentenceTransformer")
        prefix = self.data.prefix or whole.prompts.get(whole.default_prompt_name) or ""
        longest = self.data.max_length or whole.max_seq_length
        self.data = self.data.model_copy(update={"prefix": prefix, "max_length": longest})
        self.conventions = {"lower_case": bool(getattr(whole[0], "do_lower_case", False))}
        length = sentence_models.features_of(whole, ["a"], prompt=prefix).get("prompt_length")
        self.source, self.files = sentence_sources.described(whole, with_head=True)
        self.source["prompt_length"] = length
        model.register_forward_hook(sentence_sources.EmbeddingHead(whole, length), with_kwargs=True)
        return model

    def _encode(self, rows: Sequence[Row], **options: Any) -> dict[str, Any]:
        rows = [row._replace(inputs=(self.data.prefix + row.inputs[0], *row.inputs[1:])) for row in rows]
        if self.conventions.get("lower_case"):
            rows = [row._replace(inputs=tuple(text.lower() for text in row.inputs)) for row in rows]
        return super()._encode(rows, **options)

    def answer(self, model: Any, rows: Sequence[Row]) -> list[Any]:
        batches = map(self._inputs, self.chunks(rows))
        return [row for own in batches for row in _embedding(model(**own), own["attention_mask"]).tolist()]
