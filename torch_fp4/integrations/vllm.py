"""The plugin that serves vLLM's FP4 layers. vLLM finds it by its entry point; see docs/vllm.md."""

from torch_fp4.integrations._vllm import policy

__all__ = ["register"]


def register() -> None:
    """Puts our quantisation configs in the place of vLLM's. It may be called again.

    vLLM calls this in each of its processes, and would not start if it raised.
    """
    if policy.mode() == "off":
        return
    try:
        if not (reason := policy.why_not_register()):
            from torch_fp4.integrations._vllm import configs

            configs.register()
    except Exception as error:
        reason = policy.unforeseen(error)
    if reason:
        policy.logger.warning("torch_fp4 leaves FP4 layers to vLLM: %s.", reason)
