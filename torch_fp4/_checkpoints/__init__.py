"""Checkpoint files: finding, reading, checking and writing them. No framework is involved.

`checkpoint.Checkpoint` is the way in. `exporters` has a file for each library that writes them.
"""
