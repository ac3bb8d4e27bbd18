"""diffusers' group offloading to disk, which leaves uninitialised memory in the tensors' place."""

from torch.nn import Module


def check_no_group_on_disk(model: Module, action: str) -> None:
    for module in model.modules():
        hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", {}).values()
        groups = (getattr(hook, "group", None) for hook in hooks)
        if any(getattr(each, "offload_to_disk_path", None) for each in groups):
            raise ValueError(
                f"{action} needs the model's weights, which group offloading has moved to disk; "
                "do it before offloading"
            )
