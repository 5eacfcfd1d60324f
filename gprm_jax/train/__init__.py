"""One training loop, with SFT and GRPO as its objectives."""
