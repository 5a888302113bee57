"""GUI episodes: reading them, their action language, and scoring an action."""
