"""What torchtitan 0.4 needs to run on CPU ranks under torch 2.13. Import this before torchtitan.

It is written for accelerators and for torch 2.15. Nothing here touches an update or a checkpoint.
"""

from importlib import import_module
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from torch.distributed import fsdp, pipelining
from torch.nn.functional import scaled_dot_product_attention

_policy, _fully_shard = fsdp.MixedPrecisionPolicy, fsdp.fully_shard
_divide = fsdp.FSDPModule.set_gradient_divide_factor


def _divide_after_a_sum(module, factor):
    module.set_force_sum_reduction_for_comms(True)  # gloo has no PREMUL_SUM
    _divide(module, factor)


def _attention(*arguments, scale=None, **_):
    heads = (each.transpose(0, 1).float() for each in arguments[:3])
    return scaled_dot_product_attention(*heads, is_causal=True, scale=scale).transpose(0, 1)


pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = None
dist.set_timeout = dist.distributed_c10d._set_pg_timeout
fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn=None, **options: _policy(**options)
fsdp.fully_shard = lambda module, dp_mesh_dims=None, **options: _fully_shard(module, **options)
fsdp.FSDPModule.set_gradient_divide_factor = _divide_after_a_sum

_utils = import_module("torchtitan.tools.utils")
_utils.device_type = "cpu"
_utils.get_local_device = lambda: torch.device("cpu")
_utils.device_module = SimpleNamespace(
    **dict.fromkeys(
        ["set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"], lambda *_: None
    ),
    current_device=lambda: 0,
    get_device_name=lambda _: "cpu",
    get_device_properties=lambda _: SimpleNamespace(total_memory=2**30),
    memory_stats=lambda _: {},
)
import_module("torchtitan.models.common.attention.attention").varlen_attn = _attention
import_module("torchtitan.distributed.pipeline_parallel")._build_pipeline_schedule = MagicMock()
import_module("torchtitan.trainer").time = SimpleNamespace(
    perf_counter=import_module("time").perf_counter, sleep=lambda _: None
)
