"""One training loop, with SFT, DPO and GRPO as its objectives."""
