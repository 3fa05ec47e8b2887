import numpy as np
import pytest

import autoq
from autoq.tasks.cells import items_in, structure_in

WORDS = ["it's", 'a "b"', ",", "#", "[", "\\", "北京"] * 6  # enough for NumPy to wrap its lines


@pytest.mark.parametrize("write", [str, repr, lambda array: str(list(array)), lambda array: str(tuple(array.tolist()))])
@pytest.mark.parametrize("dtype", [object, str])
def test_words_are_read_however_numpy_printed_them(write, dtype):
    assert structure_in(write(np.array(WORDS, dtype)), "") == WORDS


@pytest.mark.parametrize("numbers", [[0, 1, 0], [3, -100, -100, 12], [1.0, 0.0], [7]])
def test_numbers_are_read_however_numpy_printed_them(numbers):
    array = np.array(numbers)
    assert (
        structure_in(str(array), "") == structure_in(repr(array), "") == structure_in(str(list(array)), "") == numbers
    )


@pytest.mark.parametrize("text", ["[citation needed]", "{sic}", "[1] and more", "(a)", "[exit(1)]", "[a] # b"])
def test_prose_in_brackets_is_no_list(text):
    assert structure_in(text, "") is None


@pytest.mark.parametrize("text", [str(np.arange(2000)), str(np.array(["a"] * 2000)), "['a', 'b"])
def test_a_list_that_lost_items_is_refused(text):
    with pytest.raises(autoq.InputError, match=r"row 3: the list .* is cut short"):
        structure_in(text, "row 3")


def test_a_null_is_no_word():
    with pytest.raises(autoq.InputError, match="row 3: item 2 of the list is null"):
        items_in(["a", None], "row 3", " ")
