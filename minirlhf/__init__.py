"""SFT, DPO and GRPO in plain PyTorch. docs/api.md lists the public names."""

__version__ = "0.2.0"
