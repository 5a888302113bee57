"""Rows, tokenizers and templates. Nothing here imports torch."""
