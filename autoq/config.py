"""The keys of a config. Nothing here imports torch, so mistakes show at once."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from autoq.passwords import masked

SPLITS = ("calibration", "validation", "holdout")
# Each task's module in autoq.tasks, and its class. `autoq init` picks the first that fits a model.
TASKS = {
    "retrieval": "retrieval:Retrieval",
    "reranking": "reranking:Reranking",
    "sentence-similarity": "similarity:SentenceSimilarity",
    "text-classification": "text:TextClassification",
    "token-classification": "tagging:TokenClassification",
    "question-answering": "answering:QuestionAnswering",
    "speech-recognition": "speech:SpeechRecognition",
    "text-to-text": "text_to_text:TextToText",
    "object-detection": "detection:ObjectDetection",
    "semantic-segmentation": "segmentation:SemanticSegmentation",
    "image-classification": "images:ImageClassification",
    "causal-lm": "language:CausalLanguageModelling",
    "feature-extraction": "features:FeatureExtraction",
}

Split = Literal["calibration", "validation", "holdout"]
Mode = Literal["skip", "static", "dynamic", "weight_only", "bf16"]
Range = bool | Literal["weights"]
Smooth = Annotated[float, Field(ge=0, le=1, strict=True)] | Literal["none", "None"] | None
GroupSize = Annotated[int, Field(gt=0, multiple_of=32)] | Literal["none", "None"] | None


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", coerce_numbers_to_str=True, use_attribute_docstrings=True, allow_inf_nan=False
    )


class Model(Section):
    huggingface: str | None = None
    """A model id, or a local folder. It may be a PEFT adapter, which is merged into its base."""
    revision: str | None = None
    """A branch, tag or commit of that model."""
    trust_remote_code: bool = False
    """Run the code that comes with it."""
    factory: str | None = None
    """`file.py:function` or `package.module:function`, which returns the model."""
    args: dict[str, Any] = {}
    """Keyword arguments for the factory."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.huggingface is None) == (self.factory is None):
            raise ValueError("give either huggingface or factory")
        if self.args and not self.factory:
            raise ValueError("args are for a factory")
        if self.factory and (self.revision or self.trust_remote_code):
            raise ValueError("revision and trust_remote_code are for huggingface")
        return self


class Rows(Section):
    file: str
    rows: tuple[NonNegativeInt, NonNegativeInt]
    """The first row and the one after the last, counted from 0. For a language model, rows are windows."""


class Data(Section):
    task: Literal[*TASKS] | None = None  # type: ignore[valid-type]
    factory: str | None = None
    """A function that returns a mapping from split name to batches."""
    args: dict[str, Any] = {}
    """Keyword arguments for the factory."""
    root: str = "."
    """The folder that holds the splits' files."""
    calibration: str | Rows | None = None
    validation: str | Rows | None = None
    holdout: str | Rows | None = None
    """If left out, half of the validation data."""
    text: str | Annotated[list[str], Field(min_length=1, max_length=2)] = "text"
    """The column of texts, or two columns for pairs."""
    image: str = "image"
    """The column of images, or of their paths."""
    image_size: Annotated[int, Field(ge=8, le=8192)] | None = None
    """For detection and segmentation: the shorter side to resize images to, in place of the image processor's own."""
    audio: str = "audio"
    """The column of sounds, or of their paths."""
    prefix: str = ""
    """What comes before each text of text-to-text or feature-extraction, such as "translate English to German: "."""
    unanswerable: bool = False
    """For question-answering: the model may say that there is no answer, as in SQuAD 2."""
    candidates: Annotated[int, Field(ge=2, le=10_000)] = 100
    """For reranking without labels: a query's own passages and those most like it in words, this many in all."""
    label: str | None = "label"
    """The column of labels; null to tune against the float model's own outputs."""
    classes: list[str] | dict[str, str] | None = None
    """The model's class name for each label: a list by id, or a mapping. It also names a model's unnamed classes."""
    group: str | None = None
    """A column, or a factory's key. Rows with the same value are not independent."""
    limit: dict[Split, PositiveInt] = {}
    """At most this many rows of a split."""
    batch_size: PositiveInt | None = None
    max_length: PositiveInt | None = None
    """Texts are cut at this many tokens. For a language model, the length of a window."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.task is None) == (self.factory is None):
            raise ValueError("give either task or factory")
        if self.task and (missing := [name for name in SPLITS[:2] if getattr(self, name) is None]):
            raise ValueError(f"a task needs a file for {' and '.join(missing)}")
        return self


class Metric(Section):
    per_example: str | None = None
    """A function of (output, target) that returns a number for each row."""
    evaluate: str | None = None
    """A function of the model that returns the metric."""
    compute: str | None = None
    """A function of (predictions, targets) over a whole split, as in scikit-learn."""
    predict: str | None = None
    """For compute: a function from a batch's output to its predictions."""
    bounds: tuple[float, float] | None = None
    """For per_example: the range of a row's score."""
    higher_is_better: bool = True
    against: Literal["labels", "float"] = "labels"
    """With float, per_example gets the float model's output as its target, and compute that model's predictions."""


class Budget(Section):
    absolute: float | None = None
    """The largest drop, in the metric's own units."""
    relative: float | None = None
    """The largest drop, as a share of the float model's metric."""
    confidence: float = 0.95
    strict: bool = False
    """Deliver only a certified plan."""


class Check(Section):
    metric: str | Metric
    budget: Budget
    by: str | None = None
    """`label` for each class, or a column for each of its values."""


class Limits(Section):
    latency_ms: Annotated[float, Field(gt=0)] | None = None
    size_mb: Annotated[float, Field(gt=0)] | None = None


class Latency(Section):
    sample: Annotated[int, Field(ge=1, le=1000)] | None = None
    """Time this many batches of real rows, at their own lengths."""
    statistic: Literal["median", "mean", "p95"] = "median"
    batch_size: Annotated[int, Field(ge=1, le=65536)] | None = None
    sequence_length: PositiveInt | None = None
    prompt_tokens: PositiveInt | None = None
    new_tokens: PositiveInt | None = None
    """Time the generating of this many tokens, after a prompt of prompt_tokens."""
    threads: PositiveInt | None = None
    workers: PositiveInt = 1
    """Time this many callers at once, each with `threads`."""

    @model_validator(mode="after")
    def _one_workload(self) -> Self:
        if self.sample and self.sequence_length:
            raise ValueError("a sample has its own lengths, so leave out sequence_length")
        if self.prompt_tokens and not self.new_tokens:
            raise ValueError("prompt_tokens goes with new_tokens")
        return self


class Rule(Section):
    layers: str | list[str] = "*"
    """A glob on the layer's name."""
    type: str | list[str] | None = None
    """A class name, such as Linear."""
    mode: Mode | list[Mode] | None = None
    observer: str | list[str] | None = None
    """minmax, moving_average, histogram or percentile."""
    reduce_range: Range | list[Range] | None = None
    symmetric: bool | list[bool] | None = None
    per_channel: bool | Literal["inputs"] | list[bool | Literal["inputs"]] | None = None
    """Of the weights. With inputs, a static depthwise layer's input has a range for each channel too."""
    per_token: bool | list[bool] | None = None
    smooth: Smooth | list[Smooth] = None
    smooth_by: Literal["peak", "share"] | list[Literal["peak", "share"]] | None = None
    rotate: bool | list[bool] | None = None
    """A dynamic linear layer's input, which spreads its huge channels over the others."""
    weight_bits: Literal[4, 5, 8] | list[Literal[4, 5, 8]] | None = None
    group_size: GroupSize | list[GroupSize] = None
    """For 4 and 5 bits: a multiple of 32, or none for a whole channel."""
    rounding: Literal["nearest", "gptq"] | list[Literal["nearest", "gptq"]] | None = None


class Search(Section):
    strategy: str = "auto"
    """auto, knapsack, greedy, tpe, nsga2, random, grid, or one that a package registers."""
    trials: PositiveInt | None = None
    timeout: Annotated[float, Field(gt=0)] | None = 600
    """Seconds for the whole run, verdict included."""
    patience: PositiveInt | None = 8
    """End after this many trials that do not move the front."""
    validation_rows: PositiveInt = 256
    seed: NonNegativeInt = 0
    storage: str | None = None
    """A journal file or a database URL. By default, study.journal in the output folder."""
    start_from: str | None = None
    """An earlier run's folder, or a saved model. Its plan is judged first, and the search goes on only if it fails."""


class Tracking(Section):
    uri: str | None = "auto"
    """Any MLflow tracking URI; auto for MLflow's own setting, or else mlflow.db; null for no tracking."""
    experiment: Annotated[str, Field(min_length=1, max_length=250)] | None = None
    """By default MLflow's own setting, or else autoq."""
    _folder: str = "."  # for mlflow.db


class Config(Section):
    """The settings of `autoq tune`."""

    model: Model
    data: Data
    metric: str | Metric | None = None
    """A name such as accuracy, f1, ndcg, chrf or cosine, or a function of your own. By default, the task's."""
    budget: Budget = Budget()
    checks: list[Check] = []
    """Further budgets, which must all hold."""
    limits: Limits = Limits()
    latency: Latency = Latency()
    space: list[Rule] = []
    search: Search = Search()
    objective: Literal["latency", "size", "accuracy"] = "latency"
    """accuracy is the least distortion within the limits."""
    runtime: Literal["torch", "onnxruntime", "openvino", "auto"] = "torch"
    compile: bool = False
    tracking: Tracking = Tracking()
    output: str = "out"

    @model_validator(mode="after")
    def _task_has_a_preprocessor(self) -> Self:
        if self.data.task and not self.model.huggingface:
            raise ValueError(
                "data.task takes its tokenizer or image processor from model.huggingface; use data.factory"
            )
        return self

    @property
    def columns(self) -> list[str]:
        """Those that slice or group the rows."""
        named = [self.data.group, *(check.by for check in self.checks if check.by != "label")]
        return list(dict.fromkeys(filter(None, named)))

    @property
    def storage(self) -> str:
        return self.search.storage or str(Path(self.output, "study.journal"))

    def shareable(self) -> dict[str, Any]:
        """As plain values, without passwords."""

        def scrub(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: scrub(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [scrub(item) for item in value]
            return masked(value, value) if isinstance(value, str) else value

        return scrub(self.model_dump() | {"space": [rule.model_dump(exclude_unset=True) for rule in self.space]})
