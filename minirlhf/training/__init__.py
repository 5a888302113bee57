"""What the SFT, DPO and GRPO loops share."""
