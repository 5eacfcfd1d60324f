"""The benchmarks, one to a file, and what scoring them has in common."""
