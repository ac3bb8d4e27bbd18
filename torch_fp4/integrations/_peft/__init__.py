"""Makes PEFT's adapters work on packed modules, by wrapping its methods, as it offers no hooks.

Each wrapper leaves a layer with a float base to PEFT. Importing this imports peft.
"""

from torch_fp4.integrations._peft import experts, injection, merging, variants

experts.install()
injection.install()
merging.install()
variants.install()
