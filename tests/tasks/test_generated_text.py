"""Encoder-decoder and speech models are judged on the text that they give."""

import json
from pathlib import Path

import jiwer
import numpy as np
import pytest
import sacrebleu
import small
import soundfile
import torch
import transformers as hf
from checkpoints import refusal, sentence, served, task_for, tuned, with_tokenizer, write_hub_parquet, write_tables

import autoq

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("untimed")]


def t5():
    sizes = {"vocab_size": 100, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    model = hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=3)).eval()
    model.generation_config.update(max_new_tokens=5, suppress_tokens=[0], no_repeat_ngram_size=1)
    return model


def written(model, tokenizer, text):
    inputs = tokenizer(text, return_tensors="pt", return_token_type_ids=False)
    return tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True)


def test_text_to_text():
    tokenizer = with_tokenizer(original := t5())
    table = write_tables(lambda row: {"text": sentence(3 + row % 4), "label": f"{sentence(4)} Ü"})
    assert "cannot generate" in refusal("runtime=openvino", "latency.new_tokens=null")
    Path("config.yaml").unlink()
    facts, model = tuned("data.prefix='w7 '", "latency.new_tokens=3", task="text-to-text")
    found = [written(original, tokenizer, f"w7 {text}") for text in table["text"]]
    assert 0 < facts["float_metric"] == pytest.approx(sacrebleu.corpus_chrf(found, [list(table["label"])]).score)
    assert served()(["w9 w8"]) == [written(model, hf.AutoTokenizer.from_pretrained("out/model"), "w7 w9 w8")]
    assert hf.GenerationConfig.from_pretrained("out/model").max_new_tokens == 5


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("metric", [None, "perplexity"])
def test_the_tuner_takes_the_usual_batch(labelled, metric):
    with_tokenizer(t5())
    model = hf.AutoModelForSeq2SeqLM.from_pretrained("float")

    def batch():
        labels = torch.randint(5, 100, (6, 4)).index_fill(1, torch.tensor(3), -100)
        return small.tokens(6, 7) | ({"labels": labels} if labelled else {})

    splits = {name: [batch(), batch()] for name in ("calibration", "validation", "holdout")}
    settings = {"budget": autoq.Budget(absolute=999), "trials": 2, "space": [{"mode": "dynamic"}], "metric": metric}
    result = small.tuner(model, **splits, **settings).tune()
    facts = result.to_dict()
    assert facts["metric_name"] == (metric or "chrf") and 0 < result.trials["distortion"].max() < 0.1
    assert any("teacher-forced" in note for note in result.notes) == bool(metric)
    assert labelled or metric or facts["float_metric"] == pytest.approx(100)
    result.save("saved")
    assert written(autoq.load("saved"), hf.AutoTokenizer.from_pretrained("saved"), "w1 w2")


def whisper():
    words = ["<|endoftext|>", "<|startoftranscript|>", "<|notimestamps|>", *"abcdefghĠ"]
    tokenizer = hf.WhisperTokenizer({word: place for place, word in enumerate(words)}, [], pad_token=words[0])
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    sizes |= {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "max_source_positions": 50, "init_std": 0.3}
    ids = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 1}
    model = hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(vocab_size=12, begin_suppress_tokens=[0], **sizes, **ids)
    )
    model.generation_config.max_new_tokens = 6
    return model, hf.WhisperProcessor(hf.WhisperFeatureExtractor(chunk_length=1), tokenizer)


def ctc():
    Path("vocab.json").write_text(
        json.dumps({word: i for i, word in enumerate(["<pad>", "<s>", "</s>", "<unk>", *"|abcd"])})
    )
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    convolutions = {"conv_dim": [8, 8], "conv_stride": [40, 20], "conv_kernel": [40, 20], "num_conv_pos_embeddings": 4}
    model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(vocab_size=9, **sizes, **convolutions))
    return model, hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(), hf.Wav2Vec2CTCTokenizer("vocab.json"))


@pytest.mark.parametrize("make", [whisper, ctc])
def test_speech_recognition(make):
    model, processor = make()
    model.eval().save_pretrained("float"), processor.save_pretrained("float")
    random, heard = np.random.default_rng(0), []

    def row(number):
        name = f"{len(heard)}.wav"
        soundfile.write(f"data/{name}", sound := random.uniform(-1, 1, 4000 + 900 * number), 16000, "FLOAT")
        inputs = processor(sound, sampling_rate=16000, return_tensors="pt")
        ids = model.generate(**inputs) if make is whisper else model(**inputs).logits.argmax(-1)
        heard.append(processor.decode(ids[0], **{"skip_special_tokens": True} if make is whisper else {}))
        return {"audio": name, "label": f"{heard[-1]} Bad, cab." if number % 2 else "a"}

    table = write_tables(row, 6)
    facts, _ = tuned(*["latency.new_tokens=3"] * (make is whisper), task="speech-recognition")
    plain = [[text.lower().replace(",", "").replace(".", "") for text in own] for own in (table["label"], heard[-6:])]
    assert facts["float_metric"] == pytest.approx(jiwer.wer(*plain))
    soundfile.write("stereo.flac", random.uniform(-1, 1, (9000, 2)), 22050)
    assert isinstance(served()([Path("stereo.flac").read_bytes()])[0], str)
    with pytest.raises(autoq.InputError, match="cannot read the sound"):
        served()([b"no sound"])


def test_sounds_inside_a_parquet_file_are_heard_as_their_files_are():
    model, processor = ctc()
    model.save_pretrained("float"), processor.save_pretrained("float")
    soundfile.write("a.flac", np.random.default_rng(0).uniform(-1, 1, 4000), 8000)
    Path("a.csv").write_text("audio,label\na.flac,a\n")
    write_hub_parquet(
        "a.parquet", {"audio": [{"bytes": Path("a.flac").read_bytes(), "path": "b.flac"}], "label": ["a"]}
    )
    [inside], [beside] = (task_for("speech-recognition", file).batches("holdout") for file in ("a.parquet", "a.csv"))
    assert inside["input_values"].shape == (1, 8000) and inside["input_values"].equal(beside["input_values"])
