import shutil
from pathlib import Path

import pytest

from minirlhf.gui import Action, load_episodes
from tests.gui.recordings import actions, png, refusal


@pytest.mark.parametrize(
    ("name", "count", "length"),
    [("login", 3, 6), ("login_som", 2, 6), ("registration", 2, 12), ("registration_som", 1, 12)],
)
def test_the_samples_agree_in_all_their_forms(shared, name, count, length):
    def outline(source):
        return [
            [
                (one.id, one.goal, s.screenshot, s.reasoning, s.action.type, s.action.point, s.action.text)
                for s in one.steps
            ]
            for one in load_episodes(shared / "episodes" / name / source)
        ]

    assert [len(steps) for steps in outline(".")] == [length] * count
    assert outline(".") == outline("episodes.json") == outline("episodes.parquet") == outline("canonical")
    first = load_episodes(shared / "episodes" / name)[0].steps[0].action
    assert first.box and first.mark == (None if name == "login" else 1)


def test_the_legacy_sample(shared, tmp_path):
    path = Path(shutil.copy(shared / "episodes/legacy/sample_data.json", tmp_path))
    assert "6 faults" in refusal(path) and "episode episode_001, step 5" in refusal(path)
    (tmp_path / "screenshots").mkdir()
    for index in range(6):
        (tmp_path / f"screenshots/step_{index}.png").write_bytes(png())
    assert actions(path)[:2] == [Action("click", (0.5, 0.4)), Action("type", text="user@example.com")]
