import pytest


@pytest.fixture(autouse=True)
def screenshot_cache(tmp_path_factory, monkeypatch):
    """Screenshots that the readers unpack go here, and not to the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder / "minirlhf" / "screenshots"
