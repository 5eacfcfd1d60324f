"""Scoring a judge."""
