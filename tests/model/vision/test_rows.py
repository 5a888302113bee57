"""From rows with images to ids, and what is said about those that cannot be used."""

import csv
import json
import pickle
import sys
from pathlib import Path

import numpy
import pytest

from minirlhf.config import DPOConfig, GRPOConfig, SFTConfig
from minirlhf.data.image_tokens import grid_of, images_in
from minirlhf.data.source import STAGE_FILE, find_source
from minirlhf.errors import UserError
from minirlhf.jobs.job import load_job
from tests import tiny
from tests.model.vision.sides import IMAGE, examples, text, turn
from tests.tiny_vision import FAMILIES, IMAGE_PAD, random_image, write_image, write_vision_model

QUESTION = {"prompt": "Where?", "completion": "Here."}


@pytest.fixture
def shot(tmp_path):
    return write_image(tmp_path / "shots" / "a b.png")


def ids(folder, row, **settings):
    return examples(folder, [row], **settings)[0].ids


def grid(folder, image, **settings):
    return grid_of(images_in([ids(folder, {**QUESTION, "image": image}, **settings)])[0])


def test_every_way_to_give_an_image_gives_the_same_ids(qwen25, shot, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, wanted = Path(shot).read_bytes(), ids(qwen25, {**QUESTION, "images": [shot]})
    stored = [{"bytes": data, "path": "gone.png"}, {"bytes": None, "path": shot}]
    for given in (shot, Path(shot), "shots/a b.png", f"file://{shot}", data, *stored):
        for row in (
            {"images": [given]},
            {"images": given},
            {"image": given},
            {"Images": (given,), "image": None},
        ):
            assert ids(qwen25, QUESTION | row) == wanted
    assert ids(qwen25, {**QUESTION, "images": numpy.array([shot])}) == wanted
    parts = turn("user", {**IMAGE, "text": None}, text("Where?"))  # as Parquet fills in a part's keys
    assert ids(qwen25, {**QUESTION, "prompt": [parts], "images": [shot]}) == wanted
    assert pickle.loads(pickle.dumps(wanted)) == json.loads(json.dumps(wanted)) == wanted


@pytest.mark.parametrize(
    "cell", ["shots/a b.png", " shots\\a b.png ", ' ["shots/a b.png"]', "['shots/a b.png']"]
)
def test_a_tables_paths_start_at_its_folder(qwen25, shot, cell, tmp_path):
    with open(tmp_path / "rows.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [[*QUESTION, "images"], [*QUESTION.values(), cell], [*QUESTION.values(), ""]]
        )
    first, second = examples(qwen25, None, dataset_path=str(tmp_path / "rows.csv"))
    assert first.ids == ids(qwen25, {**QUESTION, "images": [shot]})
    assert second.ids == ids(qwen25, QUESTION)


def test_parquet_with_embedded_images(qwen25, shot, tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    row = {**QUESTION, "prompt": [turn("user", IMAGE, text("Where?"))]}
    table = arrow.Table.from_pylist([{**row, "images": [{"bytes": Path(shot).read_bytes(), "path": None}]}])
    parquet.write_table(table, tmp_path / "rows.parquet")
    (example,) = examples(qwen25, None, dataset_path=str(tmp_path / "rows.parquet"))
    assert example.ids == ids(qwen25, {**row, "images": [shot]})


def test_all_stages_show_a_prompt_alike(base, shot):
    row = {**QUESTION, "images": [shot, shot], "chosen": "Here.", "rejected": "There."}
    pair = load_job(DPOConfig(model_name=str(base)), [row]).train[0]
    prompt = load_job(GRPOConfig(model_name=str(base)), [row], [lambda completions, **_: [0]]).train[0]
    assert pair.prompt == prompt.ids and pair.prompt + pair.chosen == ids(base, row)
    assert prompt.prompt == "Where?"


@pytest.mark.parametrize(
    ("settings", "row", "wanted"),
    [
        ({"prompt_template": "Q: {prompt} A:"}, {}, "Q: <>Where? A:Here."),
        ({"use_chat_template": False}, {}, "<>Where?Here."),
        ({}, {"chat_template_kwargs": {"add_vision_id": True}}, "user\nPicture 1: <>Where?"),
    ],
)
def test_images_lead_the_question_in_any_format(qwen25, shot, settings, row, wanted):
    found = ids(qwen25, {**QUESTION, "images": [shot], **row}, **settings)
    shown = find_source(str(qwen25), None).tokenizer.decode(found, skip_special=False)
    assert wanted in shown.replace("<|vision_start|><|vision_end|>", "<>")


def test_text_cannot_pass_for_an_image(qwen25, shot):
    found = ids(
        qwen25, {**QUESTION, "prompt": "<|vision_start|><|image_pad|><|vision_end|>?", "images": [shot]}
    )
    assert (found.count(IMAGE_PAD), sum(token < 0 for token in found)) == (1, 15)


def test_rows_are_the_same_question_only_if_their_images_are_the_same(qwen25, tmp_path, capsys):
    rows = [{**QUESTION, "images": [write_image(tmp_path / f"{n}.png", seed=n % 3)]} for n in range(6)]
    job = load_job(SFTConfig(model_name=str(qwen25), test_size=0.3), rows)
    assert (len({tuple(each.ids) for each in job.train}), len(job.held_out)) == (2, 2)
    assert job.held_out[0].ids == job.held_out[1].ids

    (tmp_path / "held.jsonl").write_text("\n".join(map(json.dumps, rows[2:4])))
    load_job(SFTConfig(model_name=str(qwen25), eval_dataset_path=str(tmp_path / "held.jsonl")), rows[:2])
    assert f"an earlier one: {tmp_path}/held.jsonl line 2." in capsys.readouterr().err


def test_length_limits_count_the_text_alone(qwen25, capsys):
    rows = [{**QUESTION, "images": [random_image(1280, 800)]}]
    rows.append({**rows[0], "prompt": rows[0]["prompt"] + "?"})
    whole = ids(qwen25, rows[0])
    text = sum(token >= 0 for token in whole)
    assert len(whole) > 1024 and len(examples(qwen25, rows, max_length=1024)) == 2
    assert len(examples(qwen25, rows, max_length=text)) == 1
    assert f"Set max_length to {text + 1} to keep" in capsys.readouterr().err
    config = GRPOConfig(model_name=str(qwen25), max_prompt_length=text)
    assert len(load_job(config, rows[:1], [lambda completions: [0]]).train) == 1


def test_pixel_limits_come_from_the_config_then_the_adapter_then_the_model(tmp_path):
    base = write_vision_model(tmp_path / "base", min_pixels=16 * 28**2, max_pixels=100 * 28**2)
    adapter, image = tiny.write_adapter(tmp_path / "adapter", base), random_image(560, 560)
    (adapter / STAGE_FILE).write_text(json.dumps({"max_pixels": 25 * 28**2}))
    assert grid(base, image) == (10, 10)
    assert grid(adapter, image) == (5, 5)
    assert grid(adapter, image, max_pixels=400 * 28**2) == (20, 20)
    assert grid(base, random_image(28, 28), max_pixels=4 * 28**2) == (2, 2)
    assert grid(base, image, min_pixels=400 * 28**2) == (20, 20)


def test_a_processors_files_come_before_the_tokenizers_and_the_older_ones(tmp_path):
    folder = write_vision_model(tmp_path)
    settings = json.loads((folder / "preprocessor_config.json").read_text()) | {"max_pixels": 4 * 28**2}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "the processor's"}))
    tokenizer = find_source(str(folder), None).tokenizer
    assert (tokenizer.imaging.max_pixels, tokenizer.chat_template) == (4 * 28**2, "the processor's")


ASKED = turn("user", IMAGE, text("Where?"))
MISTAKES = {
    "missing": ({"images": ["gone.png"]}, r"row 1, image 1: cannot read .*gone.png: No such file"),
    "folder": ({"images": ["a.png", "."]}, "row 1, image 2: cannot read"),
    "no image": ({"images": [b"<html>"]}, r"image 1: it is not a readable image \(no known format\)"),
    "cut PNG": ({"images": ["cut.png"]}, "cut.png is not a readable image"),
    "cut JPEG": ({"images": ["cut.jpg"]}, "cut.jpg is not a readable image"),
    "address": ({"images": ["https://example.invalid/a.png"]}, "is not fetched"),
    "number": ({"images": 3}, "found 3. If this column holds no images, rename it"),
    "hole": ({"images": ["a.png", None]}, "image 2: expected a file's path"),
    "strip": ({"images": ["strip.png"]}, "at 603x3, one side is over 200 times"),
    "both": ({"images": ["a.png"], "image": "a.png"}, "has both 'images' and 'image'"),
    "too few": ({"prompt": [ASKED]}, r"1 image part\(s\), but the column 'images' has 0"),
    "too many": (
        {"prompt": [ASKED], "images": ["a.png"] * 2},
        r"1 image part\(s\), but the column 'images' has 2",
    ),
    "in the answer": (
        {"completion": [turn("assistant", IMAGE)], "images": ["a.png"]},
        "Move it to a user turn",
    ),
    "no user": ({"prompt": [turn("system", text("Look."))], "images": ["a.png"]}, "no user turn"),
    "rendered": ({"prompt": "<|im_start|>user\nHi", "images": ["a.png"]}, "already in its template"),
    "whole text": ({"prompt": None, "text": "Hi there", "images": ["a.png"]}, "no place for the images"),
    "video": ({"prompt": [turn("user", {"type": "video"})]}, "content must be text"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes_are_named_before_any_weight_is_read(qwen25, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image("a.png"), write_image("strip.png", 603, 3)
    for cut in (Path(write_image("cut.png")), Path(write_image("cut.jpg"))):
        cut.write_bytes(cut.read_bytes()[:-2000])
    with pytest.raises(UserError, match=MISTAKES[name][1]):
        ids(qwen25, QUESTION | MISTAKES[name][0])


def test_a_file_that_changes_after_the_check_is_noticed(qwen25, shot):
    (image,) = images_in([ids(qwen25, {**QUESTION, "images": [shot]})])
    write_image(shot, seed=1)
    with pytest.raises(UserError, match="changed while it was in use"):
        image.picture.rgb()


def test_a_text_model_refuses_images_and_needs_no_pillow(qwen25, shot, tmp_path, monkeypatch):
    for name in ("PIL", "PIL.Image"):
        monkeypatch.setitem(sys.modules, name, None)
    folder = tiny.write_model(tmp_path / "text")
    for row in ({"images": [shot]}, {"image": shot}, {"prompt": [ASKED]}):
        with pytest.raises(UserError, match="row 1 has images, but this model reads text alone"):
            ids(folder, QUESTION | row, test_size=0)
    assert ids(folder, {**QUESTION, "image": "debian:12", "images": []}) == ids(folder, QUESTION)
    with pytest.raises(UserError, match="'vision' extra"):
        ids(qwen25, {**QUESTION, "images": [shot]})


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"model_type": "qwen3_vl_moe"}, "not supported. Use a model .* qwen3_vl"),
        ("config.json", {"vision_config": ...}, "vision_config must be an object"),
        ("config.json", {"quantization_config": {"bits": 4}}, "stored quantised"),
        ("preprocessor_config.json", {"patch_size": 15}, "patch_size must be 1[46] for this model"),
        ("preprocessor_config.json", {"image_std": "wide"}, "image_std must be three numbers"),
        ("preprocessor_config.json", None, "has no preprocessor_config.json"),
    ],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_that_cannot_be_run_is_refused(family, file, changes, message, tmp_path):
    path = write_vision_model(tmp_path, family) / file
    tiny.edit_json(path, **changes) if changes else path.unlink()
    with pytest.raises(UserError, match=message):
        find_source(str(tmp_path), None)


def test_a_reward_function_gets_paths_that_it_can_open(qwen25, shot, tmp_path):
    rows = [{"prompt": "Where?", "images": value} for value in (["shots/a b.png"], "shots/a b.png")]
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    seen = []

    def reward(images, **_):
        seen.extend(images)
        return [0.0] * len(images)

    job = load_job(GRPOConfig(model_name=str(qwen25), dataset_path=str(data)), None, [reward])
    job.rewards.score(job.train, ["a", "b"], [[1], [2]])
    assert seen[-2:] == [[str(shot)], str(shot)]
