"""Turning rows into traces, for each supported layout (a data set's arrangement of fields)."""
