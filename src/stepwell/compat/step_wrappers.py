"""Whether the wrappers that torch puts around an optimizer's step have anything to do just now.

Together they take as long as a small update, even when there is no hook, profiler or compiler.
"""

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

set_grad_enabled = torch._C._set_grad_enabled
"""As `torch.set_grad_enabled`, without the context manager."""


def are_needed(optimizer: torch.optim.Optimizer) -> bool:
    return bool(
        torch.compiler.is_compiling()
        or get_eval_frame_callback()
        or torch._C._autograd._profiler_enabled()
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
    )
