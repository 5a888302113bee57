"""From scored completions to statistics and a report. Nothing here imports torch."""
