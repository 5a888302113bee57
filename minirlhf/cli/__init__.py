"""Commands that help around a run: the doctor and the quickstart."""
