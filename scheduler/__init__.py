"""Decisions only: no I/O, no clock, no randomness, and no look inside a payload."""
