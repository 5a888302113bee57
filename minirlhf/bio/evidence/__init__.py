"""Questions that the fGSEA tables can answer: their evidence, their wording and their tool."""
