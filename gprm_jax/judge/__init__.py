"""Traces, the judging protocol and the judge."""
