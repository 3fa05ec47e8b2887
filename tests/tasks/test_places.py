"""Object detection and semantic segmentation, on files as tools really save them."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from checkpoints import SPLITS, served, task_for, tuned, write_tables
from PIL import Image, ImageOps
from sklearn.metrics import jaccard_score

import autoq

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("untimed")]
NAMES = {0: "cat", 1: "dog", 2: "traffic light"}
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
MASK = np.random.default_rng(0).integers(3, size=(16, 24), dtype="uint8")
COLOURS = np.array([(0, 0, 0), (128, 0, 0), (0, 128, 0)], "uint8")
UNTURNS = {3: Image.Transpose.ROTATE_180, 6: Image.Transpose.ROTATE_90, 8: Image.Transpose.ROTATE_270}


def photo(file, orientation=1, seed=0):
    """24 wide and 16 high as it is shown."""
    image, exif = (
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(16, 24, 3), dtype="uint8")),
        Image.Exif(),
    )
    exif[0x0112] = orientation
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    (image.transpose(UNTURNS[orientation]) if orientation > 1 else image).save(file, exif=exif)


def detector(names=NAMES):
    config = hf.YolosConfig(**TINY, image_size=[16, 24], patch_size=8, num_detection_tokens=4, id2label=names)
    config.initializer_range = 0.5
    model = hf.YolosForObjectDetection(config).eval()
    model.class_labels_classifier.layers[-1].weight.data *= 20  # so that it is sure of its answers
    model.class_labels_classifier.layers[-1].bias.data[-1] = -1e3  # and each is an object
    model.save_pretrained("float")
    hf.YolosImageProcessorPil(size={"height": 16, "width": 24}).save_pretrained("float")
    return model


def coco(**changes):
    """A traffic light and a crowd of cats in one image, and an image with nothing. The ids have gaps."""
    photo("val/a.png"), photo("val/b.png")
    images = [{"id": 70, "file_name": "a.png", "width": 24, "height": 16}, {"id": 5, "file_name": "b.png"}]
    annotations = [
        {"image_id": "70", "category_id": 90, "bbox": [6, 0, 12, 4]},
        {"image_id": 70, "category_id": 3, "bbox": [0, 8, 6, 8], "iscrowd": 1},
    ]
    categories = [{"id": 0, "name": "all"}, {"id": 3, "name": "Cat"}, {"id": 90, "name": "traffic_light"}]
    images[0] |= changes.pop("image", {})
    annotations[0] |= changes.pop("annotation", {})
    return {"images": images, "annotations": annotations, "categories": categories} | changes


def boxes_in(contents, **data):
    Path("annotations").mkdir(exist_ok=True)
    Path("annotations/instances_val.json").write_text(json.dumps(contents), encoding="utf-8-sig")
    batches = task_for("object-detection", "annotations/instances_val.json", **data).batches("holdout")
    return [{key: value.tolist() for key, value in row.items()} for batch in batches for row in batch["labels"]]


CLEAN = [
    {"boxes": [[0.5, 0.125, 0.5, 0.25], [0.125, 0.75, 0.25, 0.5]], "class_labels": [2, 0], "iscrowd": [False, True]},
    {"boxes": [], "class_labels": [], "iscrowd": []},
]


def test_categories_are_matched_by_name_and_boxes_become_shares_of_the_image():
    detector()
    assert boxes_in(coco()) == CLEAN
    renamed = coco(categories=[{"id": 3, "name": "kitten"}, {"id": 90, "name": "signal"}])
    assert boxes_in(renamed, classes={"kitten": "cat", "90": "traffic light"}) == CLEAN


def test_a_detector_that_pads_to_a_fixed_size_has_its_boxes_in_the_padded_frame():
    detector()
    hf.YolosImageProcessorPil(size={"height": 16, "width": 24}, pad_size={"height": 32, "width": 24}).save_pretrained(
        "float"
    )
    assert boxes_in(coco())[0]["boxes"] == [[0.5, 0.0625, 0.5, 0.125], [0.125, 0.375, 0.25, 0.25]]
    task = task_for("object-detection", "annotations/instances_val.json")
    output = hf.models.yolos.modeling_yolos.YolosObjectDetectionOutput(
        logits=torch.tensor([[[0.0, 0, 9, 0]]]), pred_boxes=torch.tensor([[[0.5, 0.0625, 0.5, 0.125]]])
    )
    [answer] = task.answer(lambda **inputs: output, [row for row in task.rows("holdout") if len(row.label["boxes"])])
    assert answer["boxes"] == [[6, 0, 18, 4]]


def test_a_crowd_may_be_marked_with_true():
    detector()
    contents = coco(annotation={"iscrowd": False})
    contents["annotations"][1]["iscrowd"] = True
    assert boxes_in(contents) == CLEAN


def test_boxes_on_a_turned_image_are_the_same_however_they_were_drawn():
    detector()
    shown, stored = coco(), coco(image={"width": 16, "height": 24}, annotation={"bbox": [0, 6, 4, 12]})
    stored["annotations"][1]["bbox"] = [8, 18, 8, 6]
    photo("val/a.png", orientation=6)
    assert boxes_in(shown) == boxes_in(stored) == CLEAN
    photo("val/a.png", orientation=3)
    with pytest.raises(autoq.InputError, match="before or after turning it"):
        boxes_in(shown)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image": {"id": 5}}, "another image has the id 5"),
        ({"image": {"file_name": "gone.png"}}, "no file .*val/gone.png"),
        ({"image": {"width": 16}}, "an image of 16×16, but this one is 24×16"),
        ({"annotation": {"image_id": 1}}, "no image has the id 1"),
        ({"annotation": {"category_id": 0}}, 'the category "all" is not one class'),
        ({"annotation": {"bbox": [1, 2, 3]}}, r"annotations\[0\]: the bbox"),
        ({"annotations": [{"image_id": 70, "category_id": 3, "bbox": [0.1, 0.1, 0.5, 0.5]}]}, "in pixels"),
        ({"annotations": [{"image_id": 70, "category_id": 3, "bbox": [12, 8, 22, 15]}]}, "right, bottom"),
        ({"annotations": []}, "have no boxes"),
    ],
)
def test_a_coco_file_that_cannot_be_read_in_one_way_is_refused(changes, message):
    detector()
    with pytest.raises(autoq.InputError, match=message):
        boxes_in(coco(**changes))


def test_a_detector_whose_classes_have_no_names_needs_them():
    detector({index: f"LABEL_{index}" for index in range(3)})
    with pytest.raises(autoq.InputError, match="have no names"):
        boxes_in(coco())
    assert boxes_in(coco(), classes=[*NAMES.values()]) == CLEAN


@torch.no_grad()
def test_a_detector_is_tuned_with_no_code_and_serves_boxes_in_pixels():
    model, processor = detector(), hf.AutoImageProcessor.from_pretrained("float")

    def detected(model, file):
        output = model(**processor(Image.open(file), return_tensors="pt"))
        return processor.post_process_object_detection(output, 0.5, [(16, 24)])[0]

    for number, split in enumerate(SPLITS):
        images, annotations = [{"id": place, "file_name": f"{split}{place}.png"} for place in range(4)], []
        for image in images:
            photo(file := f"data/images/{image['file_name']}", seed=4 * number + image["id"])
            found = detected(model, file)
            for (left, top, right, bottom), label in zip(found["boxes"].tolist(), found["labels"], strict=True):
                box = [left, top, right - left, bottom - top]
                annotations.append({"image_id": image["id"], "category_id": 10 - int(label), "bbox": box})
        categories = [{"id": 10 - index, "name": name} for index, name in NAMES.items()]
        contents = {"images": images, "annotations": annotations, "categories": categories}
        Path(f"data/{split}.json").write_text(json.dumps(contents))
    facts, loaded = tuned(task="object-detection")
    assert facts["float_metric"] == pytest.approx(1)  # the labels are its own answers
    [answer], expected = served()([Path(file).read_bytes()]), detected(loaded, file)
    assert answer["labels"] and answer["labels"] == [NAMES[index] for index in expected["labels"].tolist()]
    assert np.array(answer["boxes"]) == pytest.approx(expected["boxes"].numpy(), abs=1e-4)


def segmenter(names=NAMES, **processing):
    sizes = {"depths": [1], "sr_ratios": [1], "hidden_sizes": [16], "patch_sizes": [7], "strides": [4]}
    config = hf.SegformerConfig(
        num_encoder_blocks=1, **sizes, num_attention_heads=[1], mlp_ratios=[1], decoder_hidden_size=16, id2label=names
    )
    (model := hf.SegformerForSemanticSegmentation(config).eval()).save_pretrained("float")
    settings = {"image_processor_type": "SegformerImageProcessor", "size": 16, **processing}
    Path("float/preprocessor_config.json").write_text(json.dumps(settings))
    return model


def mask_from(image, orientation=1, file="mask.png", **data):
    photo("a.png", orientation), image.save(file)
    pd.DataFrame({"image": ["a.png"], "label": [file]}).to_csv("a.csv", index=False)
    [batch] = task_for("semantic-segmentation", "a.csv", **data).batches("holdout")
    return batch["labels"][0].numpy()


def with_palette(ids, colours):
    image = Image.fromarray(ids)
    image.putpalette(colours.flatten().tolist())
    return image


def test_a_mask_is_the_same_in_every_form():
    segmenter()
    grey, by_colour = Image.fromarray(MASK), {"#000000": "cat", "128, 0, 0": "dog", "#008000": "traffic light"}
    for image in grey, grey.convert("RGB"), grey.convert("LA"), grey.convert("I;16"), with_palette(MASK, COLOURS):
        assert (mask_from(image) == MASK).all()
    for image in Image.fromarray(COLOURS[MASK]), with_palette(2 - MASK, COLOURS[::-1]):
        assert (mask_from(image, classes=by_colour) == MASK).all()
    for orientation in 6, 8:
        assert (mask_from(grey, orientation) == MASK).all()
        assert (mask_from(grey.transpose(UNTURNS[orientation]), orientation) == MASK).all()
        assert ImageOps.exif_transpose(Image.open("a.png")).size == (24, 16)


def test_indices_are_no_ids_where_each_mask_has_its_own_palette():
    (
        segmenter(),
        photo("a.png"),
        with_palette(MASK, COLOURS).save("1.png"),
        with_palette(MASK, COLOURS[::-1]).save("2.png"),
    )
    pd.DataFrame({"image": "a.png", "label": ["1.png", "2.png"]}).to_csv("a.csv", index=False)
    with pytest.raises(autoq.InputError, match="another colour than an earlier mask's"):
        task_for("semantic-segmentation", "a.csv").rows("holdout")


def test_what_255_and_0_stand_for_depends_on_the_model():
    segmenter()
    voided = np.where(MASK == 2, 255, MASK).astype("uint8")
    assert (mask_from(Image.fromarray(voided)) == np.where(MASK == 2, -100, MASK.astype(int))).all()
    segmenter({0: "skin", 1: "mole"})
    assert (mask_from(Image.fromarray((MASK == 1).astype("uint8") * 255)) == (MASK == 1)).all()
    segmenter(reduce_labels=True)
    assert (mask_from(Image.fromarray(MASK)) == np.where(MASK == 0, -100, MASK - 1.0)).all()


@pytest.mark.parametrize(
    ("pixels", "settings", "message"),
    [
        (COLOURS[MASK], {}, "the colour #000000. Give the class"),
        (MASK + 1, {}, "the value 3, but the model has 3 classes"),
        (MASK, {"file": "mask.jpg"}, "is a JPEG"),
        (MASK[:, :16], {}, "16×16, but this one is 24×16"),
        (MASK, {"orientation": 3}, "before or after turning it"),
        (MASK // 2 * 255, {}, "black and white"),
        (MASK[..., None] // 2 * np.array([0, 0, 0, 255], "uint8"), {}, "only in its transparency"),
    ],
)
def test_a_mask_that_cannot_be_read_in_one_way_is_refused(pixels, settings, message):
    segmenter()
    with pytest.raises(autoq.InputError, match=message):
        mask_from(Image.fromarray(pixels), **settings)


@torch.no_grad()
def test_a_segmenter_is_tuned_with_no_code_and_serves_masks():
    model, seeds = segmenter(), iter(range(99))
    processor = hf.AutoImageProcessor.from_pretrained("float", size=32)

    def row(_):
        photo(f"data/{(seed := next(seeds))}.png", seed=seed), Image.fromarray(MASK).save("data/mask.png")
        return {"image": f"{seed}.png", "label": "mask.png"}

    def segmented(model, file):
        output = model(**processor(Image.open(file), return_tensors="pt"))
        return processor.post_process_semantic_segmentation(output, [(16, 24)])[0].numpy()

    files = [f"data/{name}" for name in write_tables(row, rows=4)["image"]]
    answers = np.concatenate([segmented(model, file).flatten() for file in files])
    facts, loaded = tuned("data.image_size=32", task="semantic-segmentation")
    assert facts["float_metric"] == pytest.approx(jaccard_score(np.tile(MASK.flatten(), 4), answers, average="macro"))
    [answer] = served()([Path(files[0]).read_bytes()])
    assert (np.asarray(Image.open(io.BytesIO(base64.b64decode(answer["mask"])))) == segmented(loaded, files[0])).all()
