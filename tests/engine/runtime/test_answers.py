"""An export gives the answers of the model that it was made from, or says what is wrong with the inputs."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from engine.runtime.exports import CASES, POSITIONS, VOCABULARY, arrays, images, masked, outputs_of, text

from autoq.engine.native.autoq_runtime import Error, InputError
from autoq.engine.native.instruction_sets import sets_of
from autoq.engine.native.library import Library, installed_path
from autoq.engine.program import packing
from autoq.engine.program.file import bounds, write_file
from autoq.engine.program.folder import FILE, opened, write_folder
from autoq.quant.kernels import engine


def runs_here(name):
    return isinstance(engine.load(name), engine.Engine)


@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_models_very_digits_at_other_sizes(exported, name):
    export = exported(name)
    model = opened(export.folder)
    for make in CASES[name][2:]:
        inputs = make(3, 9)
        expected = outputs_of(export.model, inputs)
        found = model(**arrays(inputs))
        assert list(found) == export.names[1]
        for array, tensor in zip(found.values(), expected, strict=True):
            np.testing.assert_array_equal(array, tensor.numpy(), strict=True)
            assert array.flags.c_contiguous


@pytest.mark.parametrize("name", ["encoder", "five_bits", "convolutional"])
@pytest.mark.parametrize("instruction_set", sets_of())
def test_every_instruction_set_runs_one_file_from_its_own_packing_or_by_repacking(exported, name, instruction_set):
    if not runs_here(instruction_set):
        pytest.skip("it does not run here")
    export, base = exported(name), sets_of()[-1]
    with open(FILE, "wb") as file:
        write_file(file, export.branches, *export.names, engine.engine().library, [engine.load(base).library])
    as_usual, from_base = (opened(folder, instruction_set=instruction_set) for folder in (export.folder, Path()))
    assert as_usual.shares_weights == (instruction_set in (sets_of()[0], base, engine.engine().name))
    assert from_base.shares_weights == (instruction_set == base)
    inputs = CASES[name][2]()
    found, repacked = as_usual(**arrays(inputs))["y0"], from_base(**arrays(inputs))["y0"]
    np.testing.assert_array_equal(found, repacked)
    np.testing.assert_allclose(found, outputs_of(export.model, inputs)[0], atol=0.02)  # a code may round the other way


@pytest.mark.parametrize(("group", "bits"), [(0, 8), (32, 4), (32, 5)])
def test_any_cpu_packs_for_the_fastest_set_as_that_set_does(group, bits):
    if not (sets_of() and runs_here(fastest := sets_of()[0])):
        pytest.skip("it does not run here")
    packer = Library(fastest, installed_path(f"{fastest}_packer"), packing_only=True)
    matrix, rows = packing.Matrix(70, 90, group, bits, 255), np.random.default_rng(0).integers(-127, 128, 6300, np.int8)
    found, expected = (packing.packed(library, matrix, rows) for library in (packer, engine.load(fastest).library))
    np.testing.assert_equal(found, expected)


def test_it_describes_itself(exported):
    export = exported("convolutional")
    model = opened(export.folder)
    assert model.inputs == [("image", np.float32, (None, 3, None, None))]
    assert model.outputs[1] == ("y1", np.float32, (None, 4))
    assert (model.notes, model.instruction_set) == ("für später", engine.engine().name)
    assert f"ids.shape[1] <= {POSITIONS}" in bounds(exported("encoder").branches[0].program, ["ids", "mask"])


def test_lists_other_widths_and_other_layouts_give_the_same_answer(exported):
    model, (ids, mask) = opened(exported("encoder").folder), arrays(text()).values()
    expected = model(ids=ids, mask=mask)["y0"]
    for found in (
        model(ids.tolist(), mask=mask.astype(bool)),
        model(mask=np.asfortranarray(mask), ids=ids.astype(">i4")),
    ):
        np.testing.assert_array_equal(found["y0"], expected)


def test_a_program_that_was_made_for_another_layout_gets_its_input_so(exported):
    export, image = exported("convolutional"), images(2, 20, 9)["image"]
    model = copy.deepcopy(export.model)
    expected = outputs_of(model, {"image": image.contiguous(memory_format=torch.channels_last)})
    program = model.forward.last.program
    assert not program.inputs[0].is_contiguous()
    write_folder(Path(), [export.branches[0]._replace(program=program)], *export.names, engine.engine().name)
    np.testing.assert_array_equal(opened(Path())(image.numpy())["y0"], expected[0])


ONES = np.ones((2, 5), np.int64)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"ids": ONES}, '"mask" is missing'),
        ({"ids": ONES, "mask": ONES, "types": ONES}, '"types" is not one of the model\'s: ids, mask'),
        ({"ids": ONES * 1.5, "mask": ONES}, '"ids" must be int64, not float64'),
        ({"ids": ONES.astype(np.uint64) << 63, "mask": ONES}, "values that int64 cannot hold"),
        ({"ids": [[1, 2], [3]], "mask": ONES}, '"ids" is not an array'),
        ({"ids": ONES[0], "mask": ONES}, "must have 2 axes, not 1"),
        ({"ids": ONES, "mask": ONES[:, :4]}, r"mask.* \[2, 4\]"),
        ({"ids": ONES[:0], "mask": ONES[:0]}, r"shape\[0\] >= 1"),
        (
            {"ids": np.tile(ONES, 3), "mask": np.tile(ONES, 3)},
            rf"shape\[1\] <= {POSITIONS}, and was given ids \[2, 15\]",
        ),
        ({"ids": ONES * VOCABULARY, "mask": ONES}, "index.* is out of range"),
        ({"ids": -ONES, "mask": ONES}, "index.* is out of range"),
    ],
)
def test_a_bad_input_is_named_and_does_no_harm(exported, inputs, message):
    model = opened(exported("encoder").folder)
    before = model(ONES, ONES)
    with pytest.raises(InputError, match=message):
        model(**inputs)
    np.testing.assert_equal(model(ONES, ONES), before)


def test_pixels_that_are_not_finite_floats_are_refused(exported):
    model = opened(exported("convolutional").folder)
    with pytest.raises(InputError, match="must be float32, not uint8"):
        model(np.zeros((1, 3, 8, 8), np.uint8))
    with pytest.raises(InputError, match="NaN or infinity"):
        model(np.full((1, 3, 8, 8), np.nan, np.float32))


def test_values_that_no_program_was_made_for_are_an_error(exported):
    export = exported("branching")
    write_folder(Path(), export.branches[:1], *export.names, engine.engine().name)
    with pytest.raises(InputError, match="a branch that the export's data did not take"):
        opened(Path())(**arrays(masked(1)))


@pytest.mark.parametrize("last", [0, 1])
def test_a_bad_value_is_named_whichever_program_meets_it(exported, last):
    model, inputs = opened(exported("branching").folder), arrays(masked(last))
    with pytest.raises(InputError, match="NaN or infinity"):
        model(inputs["x"] * np.nan, inputs["mask"])
    with pytest.raises(InputError, match="first of its 2 programs"):
        model(inputs["x"][..., :7], inputs["mask"])


def test_a_call_past_the_memory_limit_is_refused(exported):
    model = opened(exported("convolutional").folder, memory_limit=100_000)
    assert model(**arrays(images()))["y1"].shape == (2, 4)
    with pytest.raises(InputError, match="the limit is 100000"):
        model(**arrays(images(2, 100, 100)))


def test_outputs_outlive_later_calls_and_the_model(exported):
    export, inputs = exported("convolutional"), images(2, 64, 64)
    with opened(export.folder) as model:
        large = model(**arrays(inputs))["y0"]
        model(**arrays(images(2, 64, 64)))
    gc.collect()
    assert not large.flags.owndata
    np.testing.assert_array_equal(large, outputs_of(export.model, inputs)[0])
    with pytest.raises(Error, match="closed"):
        model(**arrays(inputs))


def test_callers_at_once_get_their_own_answers(exported):
    model = opened(exported("encoder").folder, threads=2)
    calls = [arrays(text(8 + number, 1 + number % POSITIONS)) for number in range(48)]
    expected = [model(**inputs) for inputs in calls]
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_equal(list(pool.map(lambda inputs: model(**inputs), calls)), expected)
