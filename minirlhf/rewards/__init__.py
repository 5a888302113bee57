"""Reward functions: lists and text in, numbers out. Nothing here imports torch."""
