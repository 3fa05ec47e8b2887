"""Models of sentence-transformers: each float score is that of the library's own evaluator."""

import numpy as np
import onnxruntime
import pytest
import small
import torch
from checkpoints import bert, embedder, refusal, sentence, served, task_for, tuned, with_tokenizer, write_tables
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator
from sentence_transformers.sentence_transformer import evaluation

import autoq
from autoq.capture.executor import Executor
from autoq.capture.fused import fused_in
from autoq.models.sentence_transformers import sentence_models
from autoq.tasks.base import Row

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("untimed")]
TEXTS = ["w1 w5 w9", "w20 w21 w22 w23 w24 w25", "w70"]


def near(found, expected):
    return np.linalg.norm(np.subtract(found, expected)) < 0.15 * np.linalg.norm(expected)


def runs_on_the_engine(model):
    return any(isinstance(own.last, Executor) and own.last.program.native_calls for own in fused_in(model).values())


def score(results, ending):
    return pytest.approx(next(value for name, value in results.items() if name.endswith(ending)), abs=1e-6)


def passages(count=14):
    own = [sentence(9) for _ in range(3 * count)]
    made = iter(range(999))
    return lambda row: {"query": sentence(3 + row % 3), "passage": own[next(made) // 24 * count + row % count]}


def test_sentence_similarity():
    original = embedder()
    table = write_tables(lambda row: {"a": sentence(), "b": sentence(4), "label": row % 7 / 2})
    facts, model = tuned("data.task=sentence-similarity", "data.text=[a, b]")
    evaluator = evaluation.EmbeddingSimilarityEvaluator(*(list(table[name]) for name in table))
    assert facts["float_metric"] == score(evaluator(original), "spearman_cosine") and facts["holdout_rows"] == 24
    assert near(model.encode_query(TEXTS), original.encode_query(TEXTS)) and runs_on_the_engine(model)
    assert near(served()(TEXTS), original.encode(TEXTS)) and len(served()([TEXTS[:2], TEXTS[1:]])) == 2


@pytest.mark.parametrize("runtime", ["torch", "openvino"])
def test_retrieval(runtime):
    original, table = embedder(), write_tables(passages())
    facts, model = tuned(f"runtime={runtime}", "latency.sample=1", task="retrieval")
    queries, corpus = dict(enumerate(table["query"])), {text: text for text in table["passage"]}
    evaluator = evaluation.InformationRetrievalEvaluator(
        queries, corpus, {i: {p} for i, p in enumerate(table["passage"])}
    )
    assert facts["float_metric"] == score(evaluator(original), "ndcg@10")
    assert near(model.encode_document(TEXTS), original.encode_document(TEXTS))
    assert near(served()({"passage": TEXTS}), original.encode_document(TEXTS))
    assert near(served()(TEXTS), original.encode_query(TEXTS))


def test_queries_that_the_search_saw_are_left_out_of_the_holdout():
    embedder(), write_tables(passages())
    facts, _ = tuned("data.holdout={file: validation.csv, rows: [3, 20]}", "data.label=null", "latency.sample=1")
    assert facts["float_metric"] == pytest.approx(1) and facts["verdict"] == "observed"
    assert any("every holdout row" in note for note in facts["notes"])


@pytest.mark.parametrize("labelled", [False, True])
def test_reranking(labelled):
    with_tokenizer(bert("ForSequenceClassification", num_labels=1))
    (original := CrossEncoder("float", device="cpu")).save("float", create_model_card=False)
    graded = lambda row: {"query": f"w{row // 4}", "passage": sentence(), "label": int(row % 4 == 1)}  # noqa: E731
    table = write_tables(graded if labelled else passages(6))
    facts, model = tuned("latency.sample=1", task="reranking")
    samples = []
    for query, own in table.groupby("query"):
        relevant = set((own[own["label"] == 1] if labelled else own)["passage"])
        others = set((own if labelled else table)["passage"]) - relevant
        samples.append({"query": query, "positive": list(relevant), "negative": list(others)})
    assert facts["float_metric"] == score(CrossEncoderRerankingEvaluator(samples)(original), "ndcg@10")
    pairs = [TEXTS[:2], TEXTS[1:]]
    assert near(model.predict(pairs), original.predict(pairs)) and runs_on_the_engine(model)
    assert near(served()(pairs), original.predict(pairs))


def test_an_embedding_model_is_no_reranker():
    embedder(), write_tables(passages())
    assert "use the task retrieval" in refusal("data.task=reranking")
    assert "takes two columns" in refusal("data.text=query")


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
def test_feature_extraction_certifies_and_returns_the_models_own_embedding(runtime):
    original = embedder()
    write_tables(lambda _: {"query": sentence()})
    _, model = tuned("data.task=feature-extraction", "data.text=query", "latency.sample=1", f"runtime={runtime}")
    inputs = dict(original.tokenizer(TEXTS, padding=True, return_tensors="pt"))
    output = model(**inputs)
    assert output.last_hidden_state.shape[-1] == 32 and near(
        output["sentence_embedding"].detach(), original.encode(TEXTS)
    )
    assert near(served()(TEXTS), original.encode(TEXTS))
    if runtime != "torch":
        session = onnxruntime.InferenceSession("out/model/model.onnx")
        [found] = session.run(["sentence_embedding"], {name: own.numpy() for name, own in inputs.items()})
        assert near(found, original.encode(TEXTS))


@pytest.mark.parametrize("kind", ["texts", "pairs", "cross-encoder"])
def test_the_tuner_takes_one_as_it_is(kind):
    if kind == "cross-encoder":
        with_tokenizer(bert("ForSequenceClassification", num_labels=1))
    original = CrossEncoder("float", device="cpu") if kind == "cross-encoder" else embedder()

    def batch():
        pairs = [(sentence(), sentence(3)) for _ in range(8)]
        return [a for a, _ in pairs] if kind == "texts" else (pairs, [row / 8 for row in range(8)])

    splits = {name: [batch(), batch()] for name in ("calibration", "validation", "holdout")}
    result = small.tuner(
        original, **splits, budget=autoq.Budget(absolute=2), trials=2, space=[{"mode": "dynamic"}]
    ).tune()
    assert (result.to_dict()["metric_name"], result.to_dict()["holdout_rows"]) == (
        "centred_cosine" if kind == "texts" else "spearman",
        16,
    )
    result.save("saved")
    use = (lambda model: model.predict([TEXTS[:2]])) if kind == "cross-encoder" else lambda model: model.encode(TEXTS)
    assert np.array_equal(use(autoq.load("saved")), use(result.model)) and near(use(result.model), use(original))


@torch.no_grad()
def test_what_is_judged_is_what_encode_gives():
    (model := embedder()).truncate_dim, model.default_prompt_name = 5, "document"
    for role, encode in (None, model.encode), ("query", model.encode_query), ("document", model.encode_document):
        output = sentence_models.call(model, sentence_models.features_of(model, TEXTS, role))
        assert output["sentence_embedding"].numpy() == pytest.approx(encode(TEXTS), abs=1e-5)
    assert sentence_models.as_forward_gives(output)["sentence_embedding"].shape == (3, 24)
    model.save("float", create_model_card=False)
    task = task_for("feature-extraction", "none.csv")
    assert task.answer(task.model(), [Row("", (text,)) for text in TEXTS]) == pytest.approx(
        model.encode(TEXTS), abs=1e-5
    )


@pytest.mark.parametrize("activation", [None, torch.nn.Identity(), torch.nn.Softplus(beta=3), torch.tanh])
@torch.no_grad()
def test_what_is_judged_is_what_predict_gives(activation):
    with_tokenizer(bert("ForSequenceClassification", num_labels=1))
    model, pairs = CrossEncoder("float", device="cpu", activation_fn=activation), [TEXTS[:2], TEXTS[1:]]
    scores = sentence_models.call(model, sentence_models.prepared(model, pairs))["scores"]
    assert scores.flatten().numpy() == pytest.approx(model.predict(pairs), abs=1e-5)
    if activation is torch.tanh:  # which the library cannot save
        autoq.save(autoq.quantize(model, autoq.Choice(mode="dynamic"), fuse=False), "saved")
        with pytest.raises(autoq.InputError, match="pass its float architecture"):
            autoq.load("saved")
