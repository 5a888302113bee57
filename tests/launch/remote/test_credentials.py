import pytest

from minirlhf.errors import UserError
from minirlhf.launch.remote.credentials import read_variables
from tests.launch.cloud.fixtures import isolated  # noqa: F401


def test_a_server_that_wandb_login_saved_counts_and_a_variable_wins(tmp_path, monkeypatch):
    (tmp_path / "wandb config").mkdir()
    (tmp_path / "wandb config/settings").write_text(
        "[default]\nbase_url = https://lab.invalid\nentity = me\n"
    )
    monkeypatch.setenv("WANDB_ENTITY", "team")
    monkeypatch.setenv("WANDB_DIR", "/only/here")
    monkeypatch.setenv("HF_ENDPOINT", "https://hub.invalid")
    wandb = {"WANDB_BASE_URL": "https://lab.invalid", "WANDB_ENTITY": "team"}
    assert read_variables(uses_wandb=True, uses_hub=False) == wandb
    assert read_variables(uses_wandb=False, uses_hub=True) == {"HF_ENDPOINT": "https://hub.invalid"}


def test_an_address_with_a_password_is_refused_without_showing_it(monkeypatch):
    monkeypatch.setenv("WANDB_BASE_URL", "https://me:hidden@lab.invalid")
    with pytest.raises(UserError, match="WANDB_BASE_URL holds a password") as caught:
        read_variables(uses_wandb=True, uses_hub=False)
    assert "hidden" not in str(caught.value)
