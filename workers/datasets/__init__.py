"""A job's files: its input as ranges of rows, its results as they arrive, and its output."""
