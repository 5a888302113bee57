import pytest

from tests import tiny

EOS_IDS = [2, *range(200, 235)]  # so that a random model's completions end, and at many lengths


@pytest.fixture(scope="session")
def stage(tmp_path_factory):
    """A Mistral whose window is shorter than the rows, and an earlier stage's adapter of another rank."""
    folder = tmp_path_factory.mktemp("stage")
    base = tiny.write_model(folder / "base", "mistral", sliding_window=12, eos_token_id=EOS_IDS)
    earlier = tiny.write_adapter(folder / "earlier", base, rank=6, alpha=6, seed=3)
    return {"model_name": str(base), "sft_model_path": str(earlier)}
