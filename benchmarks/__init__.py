"""Measurements of whole models. `python -m torch_fp4 bench` times single products."""
