"""Checkpoint files: finding, reading, checking and writing them. No model is involved."""
