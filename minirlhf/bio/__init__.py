"""Spaceflight transcriptomics: questions from fGSEA tables, and the verifiers that score answers."""
