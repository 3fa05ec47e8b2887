"""An export generates the torch model's tokens under its generation config, or says why it cannot."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import small
import torch
from engine.runtime.fuzzing import COMPILER, fuzz
from engine.runtime.generators import END, PAD, VOCABULARY, WINDOW, windowed

import autoq
from autoq.capture.calls import unfused
from autoq.engine.native.autoq_runtime import InputError
from autoq.engine.program.folder import opened
from autoq.quant.kernels.engine import engine
from autoq.runtimes.engine.branches import Unexportable
from autoq.runtimes.engine.model import EngineModel
from autoq.runtimes.engine.policy import policy_of, sampling_settings
from autoq.runtimes.engine.tokens import compare_tokens


def prompts(*lengths, on_the_left=True):
    ids = torch.randint(8, VOCABULARY, (len(lengths), max(lengths)))
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if on_the_left else mask
    return ids.masked_fill(mask == 0, PAD), mask


def assert_same_tokens(export, ids, mask, **settings):
    with unfused():
        expected = export.model.generate(ids, attention_mask=mask, **settings)
    assert opened(export.folder).generate(ids, mask, **settings).tolist() == expected.tolist()
    return expected


@pytest.mark.parametrize("lengths", [(1,), (1, 1), (4,), (WINDOW,), (30,), (5, 1, 3), (2, WINDOW + 4), (7, 7, 7, 6)])
def test_prompts_are_continued_as_in_torch_while_a_window_fills(generator, lengths):
    export = generator("windowed")
    assert_same_tokens(export, *prompts(*lengths), max_new_tokens=2 * WINDOW, min_new_tokens=WINDOW + 2)
    assert_same_tokens(export, *prompts(*lengths), max_new_tokens=WINDOW + 2, num_beams=2)


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_rows_end_at_an_end_token_and_a_missing_mask_and_length_are_as_in_torch(generator):
    export, (ids, _) = generator("windowed"), prompts(6, 2, 5, 6, 3, 4)
    tokens = assert_same_tokens(export, ids, None)
    assert tokens.shape[1] <= 6 + 20 and (tokens[:, -1] == PAD).any()


@pytest.mark.parametrize("lengths", [(1,), (9,), (4, 12, 2)])
def test_an_encoder_decoder_answers_as_in_torch_with_the_beams_of_its_config_or_without(generator, lengths):
    export, batch = generator("translator"), prompts(*lengths, on_the_left=False)
    assert assert_same_tokens(export, *batch)[0, -1] == END
    assert_same_tokens(export, *batch, num_beams=1, max_new_tokens=30)


def test_a_seed_repeats_its_draws_which_keep_to_top_k(generator):
    served, (ids, _) = opened(generator("windowed").folder), prompts(4)

    def drawn(**settings):
        return served.generate(ids, max_new_tokens=12, min_new_tokens=12, **settings).tolist()

    assert drawn(temperature=2, seed=1) == drawn(temperature=2, seed=1) != drawn(temperature=2, seed=2)
    assert drawn(temperature=9) != drawn(temperature=9)
    assert drawn(top_k=1) == drawn(top_p=1e-9) == drawn(temperature=0, top_k=9) == drawn()
    firsts = served.generate(ids.repeat(200, 1), max_new_tokens=1, temperature=9, top_k=3, seed=0)[:, -1]
    assert len(set(firsts)) == 3


@pytest.mark.parametrize(
    ("ids", "settings", "message"),
    [
        ([[5, 6], [5, PAD]], {}, "row 1 ends in padding; pad the prompts on the left"),
        ([[5, 6]], {"attention_mask": [[1]]}, r"attention_mask has the shape \[1, 1\]"),
        ([[5, 6]], {"attention_mask": [[2, 1]]}, "only 0 and 1"),
        ([5, 6], {}, "must have 2 axes"),
        ([[]], {}, "at least one row and one token"),
        ([[VOCABULARY]], {}, "out of range"),
        ([[5]], {"max_new_tokens": 0}, "max_new_tokens must be an integer from 1"),
        ([[5]], {"max_new_tokens": 10**6}, "more than memory_limit"),
        ([[5]], {"temperature": -1}, "temperature must be"),
        ([[5]], {"top_p": 0}, "top_p must be above 0"),
        ([[5]], {"top_k": 3, "num_beams": 2}, "beam search takes no"),
    ],
)
def test_a_bad_call_names_its_fault(generator, ids, settings, message):
    with pytest.raises(InputError, match=message):
        opened(generator("windowed").folder, memory_limit=1 << 20).generate(ids, **settings)


def test_a_cache_stops_growing_at_the_memory_limit(generator):
    served = opened(generator("translator").folder, memory_limit=1 << 17)
    assert served.generate([[5]], max_new_tokens=20, min_new_tokens=20).shape == (1, 21)
    with pytest.raises(InputError, match="the sizes are past a limit"):
        served.generate([[5]], max_new_tokens=1000, min_new_tokens=1000)


def test_an_export_of_another_kind_of_model_says_that_it_cannot_generate(exported):
    with pytest.raises(InputError, match="cannot generate: its model has no generate"):
        opened(exported("branching").folder).generate([[1]])


def test_many_callers_generate_at_once(generator):
    served = opened(generator("windowed").folder, threads=2)
    batches = [prompts(*range(1, 2 + number % 5)) for number in range(20)]

    def generate(batch):
        return served.generate(*batch, max_new_tokens=20).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate, batches)) == list(map(generate, batches))


def test_the_manuals_c_program_gives_the_same_tokens(generator):
    folder, page = generator("windowed").folder, (small.ROOT / "docs/serving.md").read_text()
    (source,) = (code for code in re.findall(r"^```c\n(.*?)^```", page, re.S | re.M) if "autoq_generate" in code)
    Path("continue.c").write_text(source)
    linking = [f"-I{folder}/include", f"-L{folder}/lib", "-lautoq", f"-Wl,-rpath,{folder}/lib"]
    subprocess.run([COMPILER, "continue.c", *linking, "-o", "continue"], check=True)
    found = subprocess.check_output(["./continue", folder / "model.autoq", "9", "10", "11"]).split()
    assert [list(map(int, found))] == opened(folder).generate([[9, 10, 11]], max_new_tokens=64).tolist()


def test_damaged_files_that_generate_do_no_harm(generator):
    folders = [generator(name).folder for name in ("windowed", "translator")]
    counts = fuzz(folders[0] / "lib", folders, [engine().name], 300)
    assert counts["refused"] > 30 and counts["generations"] > 30


def test_an_export_that_generates_other_tokens_is_not_kept(generator, monkeypatch):
    export = generator("windowed")
    generation = export.generation._replace(probes=export.generation.probes[:1])
    with EngineModel(export.folder) as served, unfused():
        agreement = compare_tokens(export.model, served, generation, [])
        assert agreement.same == agreement.sequences > 0
        monkeypatch.setattr(export.model.generation_config, "suppress_tokens", list(range(8, VOCABULARY)))
        with pytest.raises(autoq.InputError, match="generates other tokens"):
            compare_tokens(export.model, served, generation, [])


@pytest.mark.parametrize(
    ("name", "value"),
    [("sequence_bias", [[[5], 1.0]]), ("max_time", 9.0), ("stop_strings", ["."]), ("prompt_lookup_num_tokens", 3)],
)
def test_a_setting_that_the_engine_lacks_is_named(name, value):
    model = windowed()
    setattr(model.generation_config, name, value)
    with pytest.raises(Unexportable, match=f"its generation config sets {name}, and "):
        policy_of(model, 9)


def test_a_config_that_samples_is_exported_greedy_and_its_settings_are_named():
    model = windowed()
    model.generation_config.update(do_sample=True, min_p=0.1, num_return_sequences=2)
    assert (policy_of(model, 9).choice.temperature, policy_of(model, 9).choice.returned) == (0, 1)
    assert sampling_settings(model) == {"do_sample": True, "min_p": 0.1, "num_return_sequences": 2}
