from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import transformers as hf
from checkpoints import class_label, task_for, write_hub_parquet
from PIL import Image

import autoq

GREY = np.random.default_rng(0).integers(256, size=(8, 8), dtype="uint8")


def checkpoint(channels=3):
    hf.ViTConfig(num_channels=channels, id2label={0: "cat", 1: "dog"}).save_pretrained("float")
    Path("float/preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": 8, "do_normalize": false, "do_convert_rgb": true}'
    )


def save(pixels, file):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(file)


def batch_of(file):
    [batch] = task_for("image-classification", file).batches("holdout")
    return batch


@pytest.mark.parametrize("channels", [1, 3])
def test_a_grey_image_is_the_same_at_any_depth(channels):
    checkpoint(channels)
    deep = GREY.astype("uint16") * 257
    save(GREY, "all/cat/a.png"), save(deep, "all/cat/b.png"), save(deep.astype(">u2"), "all/cat/c.tif")
    save(deep.astype("int32"), "all/cat/d.pgm")
    expected = np.broadcast_to(GREY / 255, (4, channels, 8, 8))
    assert batch_of("all")["pixel_values"].numpy() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("pixels", "message"), [(GREY.astype("uint16") * 16, "no higher than 3968"), (GREY / np.float32(255), "32-bit")]
)
def test_an_image_with_no_known_white_is_refused(pixels, message):
    checkpoint(), save(pixels, "all/cat/a.tif")
    with pytest.raises(autoq.InputError, match=message):
        batch_of("all")


def test_links_are_followed_and_a_bad_one_is_an_error():
    checkpoint(), save(GREY, "all/cat/a.png"), save(GREY, "elsewhere/b.png")
    Path("all/dog").symlink_to("../elsewhere")
    assert batch_of("all")["labels"].tolist() == [0, 1]
    for target, message in ("gone", "is a broken link"), ("..", "is a link to a folder that holds it"):
        Path("all/cat/link").symlink_to(target)
        with pytest.raises(autoq.InputError, match=f"all/cat/link {message}"):
            batch_of("all")
        Path("all/cat/link").unlink()


def test_the_hubs_parquet_has_its_images_and_class_names_inside():
    checkpoint(), save(GREY, "a.png")
    images = [{"bytes": Path("a.png").read_bytes(), "path": "gone.png"}, {"bytes": None, "path": "a.png"}]
    write_hub_parquet("a.parquet", {"image": images, "label": [0, 1]}, label=class_label("dog", "cat"))
    batch = batch_of("a.parquet")
    assert batch["labels"].tolist() == [1, 0]
    assert batch["pixel_values"].numpy() == pytest.approx(np.broadcast_to(GREY / 255, (2, 3, 8, 8)), abs=1e-6)
    pd.read_parquet("a.parquet").to_csv("a.csv")
    assert batch_of("a.csv")["pixel_values"].equal(batch["pixel_values"])
