"""Decoding: the engine, its paged cache, its drafts and its CUDA graphs."""
