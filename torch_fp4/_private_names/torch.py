"""torch's private names. `import torch` has already loaded all these modules."""

from torch import _C, _guards, _ops, _prims_common
from torch._functorch import utils as _functorch_utils
from torch.autograd import forward_ad, function
from torch.utils import _pytree

OpOverload = _ops.OpOverload
OpOverloadPacket = _ops.OpOverloadPacket

AutoDispatchBelowADInplaceOrView = _C._AutoDispatchBelowADInplaceOrView
AutoDispatchBelowAutograd = _C._AutoDispatchBelowAutograd
DisableAutocast = _C._DisableAutocast
DisableTorchFunctionSubclass = _C.DisableTorchFunctionSubclass
ExcludeDispatchKeyGuard = _C._ExcludeDispatchKeyGuard
after_ADInplaceOrView_keyset = _C._after_ADInplaceOrView_keyset
after_autograd_keyset = _C._after_autograd_keyset
any_requires_grad = _C._any_requires_grad
is_alias_of = _C._is_alias_of  # type: ignore[attr-defined]
is_any_autocast_enabled = _C._is_any_autocast_enabled
len_torch_dispatch_stack = _C._len_torch_dispatch_stack

SingleLevelFunction = function._SingleLevelFunction
are_functorch_transforms_active = _C._are_functorch_transforms_active
enable_single_level_autograd_function = _functorch_utils.enable_single_level_autograd_function
set_fwd_grad_enabled = forward_ad._set_fwd_grad_enabled

CompileContext = _guards.CompileContext
make_contiguous_strides_for = _prims_common.make_contiguous_strides_for
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only

IN_PLACE = {
    # Only the vendors' routes and `bench` call these, so the package must import without them.
    "torch": ["_grouped_mm", "_scaled_mm", "_scaled_mm_v2"],
    "torch:Tensor": ["_make_subclass", "_version"],
    "torch.optim.swa_utils": ["_foreach_addcdiv_"],
    "torch._dynamo.eval_frame:OptimizedModule": ["_orig_mod"],
    "torch._ops:OpOverload": ["_op", "_schema"],
    "torch.autograd.forward_ad": ["_current_level"],
    "torch.compiler": ["_is_exporting_flag"],
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper": ["_checkpoint_wrapped_module"],
    "torch.distributed.tensor:DTensor": ["_local_tensor"],
    "torch.distributed.tensor.parallel:ParallelStyle": ["_apply"],
    "torch.nn:Module": [
        *("_buffers", "_modules", "_non_persistent_buffers_set", "_parameters"),
        *("_backward_hooks", "_backward_pre_hooks", "_forward_hooks", "_forward_pre_hooks"),
        *("_apply", "_load_from_state_dict", "_save_to_state_dict"),
    ],
    "torch.nn:Parameter": ["_is_param"],
}
