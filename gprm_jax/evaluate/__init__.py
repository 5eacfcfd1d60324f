"""Scoring a judge on labelled solutions, for `gprm eval` and for runs alike."""
