"""Commands that help around a run: `doctor`, `quickstart` and `chat`."""
