from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from checkpoints import task_for, with_tokenizer

import autoq

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("untimed")]
IDS = torch.tensor([[2, 7, 99, 3]])


def adapted(kind, auto_class, settings, saving=None, prepare=None, **loading):
    """Saves a base model and a LoRA adapter of it. Returns the latter."""
    sizes = {"vocab_size": 100, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"hidden_dim" if kind == "distilbert" else "intermediate_size": 16, "tie_word_embeddings": True}
    config = hf.AutoConfig.for_model(kind, **sizes)
    with_tokenizer((hf.AutoModelForCausalLM if kind == "llama" else hf.AutoModelForMaskedLM).from_config(config))
    Path("float").rename(base := Path("base").absolute())
    model = getattr(hf, auto_class).from_pretrained(base, **loading)
    if prepare:
        prepare(model)
    model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **settings))
    model.save_pretrained("float", **saving or {})
    return model.eval()


@pytest.mark.parametrize(
    ("kind", "settings", "saving"),
    [
        ("distilbert", {"task_type": "SEQ_CLS", "target_modules": ["q_lin"]}, {"safe_serialization": False}),
        ("roberta", {"modules_to_save": ["classifier"], "use_dora": True}, {}),
    ],
)
def test_an_adapter_brings_a_head_for_its_own_classes(kind, settings, saving):
    original = adapted(kind, "AutoModelForSequenceClassification", settings, saving, num_labels=5)
    model = task_for("text-classification", "none.csv", classes=[*"abcde"]).model()
    assert model.config.id2label[4] == "e"
    torch.testing.assert_close(model(IDS).logits, original(IDS).logits)


def test_an_adapter_brings_the_tokens_that_were_added():
    grow = lambda model: model.resize_token_embeddings(104, mean_resizing=False)  # noqa: E731
    original = adapted("llama", "AutoModelForCausalLM", {"task_type": "CAUSAL_LM"}, prepare=grow)
    torch.testing.assert_close(task_for("causal-lm", "none.txt").model()(IDS + 4).logits, original(IDS + 4).logits)


@pytest.mark.parametrize(
    ("kind", "auto_class", "settings", "task", "message"),
    [
        ("bert", "AutoModelForSequenceClassification", {"task_type": "SEQ_CLS"}, "text-classification", "bert.pooler"),
        ("llama", "AutoModel", {}, "causal-lm", "not trained on a LlamaForCausalLM"),
        ("llama", "AutoModelForCausalLM", {"target_modules": ["lm_head"]}, "causal-lm", "tied layers"),
    ],
)
def test_an_adapter_that_would_not_give_the_trained_model_is_refused(kind, auto_class, settings, task, message):
    adapted(kind, auto_class, settings)
    with pytest.raises(autoq.InputError, match=message):
        task_for(task, "none.txt").model()
