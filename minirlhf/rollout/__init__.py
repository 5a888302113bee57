"""Batched decoding with each prompt cached once."""
