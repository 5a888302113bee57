"""A job with images must be the same job in its bundle, once the originals are gone."""

import datetime
import json
import shutil

import pytest

pytest.importorskip("PIL")
pytest.importorskip("pyarrow")

from minirlhf.config import SFTConfig
from minirlhf.config.loading import load_config
from minirlhf.errors import UserError
from minirlhf.gui import write_parquet
from minirlhf.jobs.checksums import fingerprint_rows
from minirlhf.jobs.job import load_job
from minirlhf.launch.remote.staging import stage_in_place, stage_job
from minirlhf.records.identity import identity
from tests.gui import recordings
from tests.gui.conftest import screenshot_cache  # noqa: F401
from tests.gui.login import login
from tests.launch.remote.test_staging import arrive
from tests.tiny_vision import write_image, write_vision_model


@pytest.fixture
def here(tmp_path, monkeypatch):
    write_vision_model(tmp_path / "here/work/model")
    monkeypatch.chdir(tmp_path / "here/work")
    return tmp_path / "here"


@pytest.fixture
def moved(here, tmp_path, monkeypatch, screenshot_cache):  # noqa: F811
    """Sends a job away, and returns the bundle if the job there has the same rows."""

    def send(**settings):
        config = SFTConfig(model_name="model", **settings)
        before, bundle = load_job(config), stage_job(config, images=True)
        packages = bundle.packages
        arrive(bundle, tmp_path / "far")
        monkeypatch.chdir(tmp_path / "far")
        shutil.rmtree(here)
        shutil.rmtree(screenshot_cache, ignore_errors=True)
        after = load_job(load_config(SFTConfig, ["config.yaml"]))
        assert identity(after) == identity(before)
        for ours, theirs in ((before.train, after.train), (before.held_out, after.held_out)):
            assert [item.ids for item in ours] == [item.ids for item in theirs]
            first, second = (fingerprint_rows(item.row for item in items) for items in (ours, theirs))
            assert first == second
        return bundle, packages

    return send


def row(images, column="images"):
    return {"prompt": "What is this?", "completion": "noise", column: images}


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def test_images_arrive_however_rows_name_them(here, moved):
    names = ["work/data/a.png", "work/a.png", "elsewhere/a.png", "work/data/.hidden/a.png", "elsewhere/b.png"]
    paths = [write_image(here / name, 56, 56, seed) for seed, name in enumerate(names)]
    write_image(here / "work/data/private.png")
    (here / "work/data/link").symlink_to(here / "elsewhere")
    rows = [
        row(["a.png", "../a.png"]),
        row(paths[2], "image"),
        row([{"bytes": None, "path": ".hidden/a.png"}]),
    ]
    rows += [row(["link/../work/a.png"]), row([])]
    train = write_rows(here / "work/data/rows.jsonl", rows)
    held_out = write_rows(here / "elsewhere/rows.jsonl", [row(["b.png"])])
    bundle, packages = moved(dataset_path=train, eval_dataset_path=held_out)
    assert {str(file) for place, file in bundle.files.items() if place[-4:] == ".png"} == set(paths)
    assert packages == ["pillow"]


def test_a_table_that_holds_its_images_goes_as_it_is(here, moved):
    table = recordings.save_parquet(here / "work", [row([{"bytes": recordings.png()}])], "rows.parquet")
    bundle, packages = moved(dataset_path=str(table))
    assert bundle.files["rows.parquet"] == table and packages == ["pyarrow", "pillow"]


def test_rows_that_cannot_travel_are_refused(here):
    dated = row([write_image(here / "a.png")]) | {"day": datetime.date(2020, 1, 1)}
    table = recordings.save_parquet(here / "work", [dated], "rows.parquet")
    with pytest.raises(UserError, match=r"rows.parquet row 1: .* of type date .* Make that column text"):
        stage_job(SFTConfig(dataset_path=str(table)), images=True)


@pytest.mark.parametrize("use_som", [False, True])
def test_episodes_keep_their_actions_and_their_split(here, moved, use_som):
    write_parquet([login(here, number) for number in range(4)], here / "work/all.parquet")
    _, packages = moved(episodes_path="all.parquet", test_size=0.25, use_som=use_som)
    assert packages == ["pyarrow", "pillow"]


def test_held_out_episodes_and_absolute_screenshots_arrive(here, moved):
    record = recordings.episode(here)
    for step in record["steps"]:
        step["observation"]["screenshot_path"] = str(here / step["observation"]["screenshot_path"])
    recordings.save_json(here / "work/episodes", record)
    write_parquet([login(here)], here / "held-out.parquet")
    moved(episodes_path="episodes", eval_dataset_path="../held-out.parquet")


@pytest.mark.parametrize("write", [recordings.old_capture, recordings.new_capture])
def test_a_capture_sends_its_frames_alone(here, moved, write):
    write(here / "work/capture", recordings.click(1, 50, 50) + recordings.keys(2, "a", "b"))
    in_place = stage_in_place(SFTConfig(episodes_path="capture"), "job", {}, images=True).packages
    assert in_place == (["pillow", "av"] if write is recordings.old_capture else ["pillow"])
    bundle, packages = moved(episodes_path="capture")
    assert not [place for place in bundle.files if "capture/" in place] and "av" not in packages
