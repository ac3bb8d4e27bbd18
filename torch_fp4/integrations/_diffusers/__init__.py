"""diffusers' models with packed layers.

`switch` sends FP4 folders, and `single_file` FP4 files, to the `quantizer`. That has `plan` swap
packed layers into the empty model, and hands their tensors to diffusers' loader. `saving` writes.
"""
