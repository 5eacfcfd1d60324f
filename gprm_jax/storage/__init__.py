"""Paths, commit markers and checkpoints, on local disk or gs://."""
