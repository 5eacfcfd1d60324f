"""Finding a solution's final answer, and deciding whether it equals the gold answer."""
