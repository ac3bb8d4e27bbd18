"""The benchmark behind `python -m torch_fp4 bench`.

`groups` says what to measure, `trials` and `rivals` prepare each contender's calls, `timing` times
them, `runner` gathers a `Result` for each row, and `table` and `plot` show the results.
"""
