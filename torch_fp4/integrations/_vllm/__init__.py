"""vLLM's FP4 layers on our kernels.

`configs` decides who serves each layer, `linear` and `experts` serve it, and `fusion` joins a
product with its neighbours when vLLM compiles the model. Only `policy` loads without vLLM.
"""
