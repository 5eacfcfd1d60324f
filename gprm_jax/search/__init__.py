"""Choosing among a policy's solutions with a judge: best-of-N and guided search."""
