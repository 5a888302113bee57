"""GUI episodes: reading them, their action language, and scoring an action."""

from minirlhf.gui.episode import Action, Episode, Step
from minirlhf.gui.export import write_parquet
from minirlhf.gui.load import load_episodes

__all__ = ["Action", "Episode", "Step", "load_episodes", "write_parquet"]
