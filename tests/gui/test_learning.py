"""A shorter run of `python -m benchmarks.clicks`."""

from benchmarks import clicks


def test_a_tiny_model_learns_to_click_what_the_screenshot_shows(tmp_path):
    found = clicks.measure(tmp_path, "qwen2_5_vl", seed=1, screens=4000, held_out=200, epochs=4)
    hits = {name: metrics["click_hit_rate"] for name, metrics in found.items()}
    assert hits["true"] - hits["shuffled"] >= 0.3 and hits["untrained"] < 0.05, hits
