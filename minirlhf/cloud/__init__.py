"""Launchers for rented GPUs. They run on a laptop, and never import torch."""
