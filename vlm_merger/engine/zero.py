"""The engine that shards a model among the ranks, by DeepSpeed's ZeRO. Importing this takes seconds."""

from typing import Any

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed import utils as zero
from deepspeed.runtime.zero import GatheredParameters
from torch import Tensor, nn

from vlm_merger.engine.config import RunConfig
from vlm_merger.engine.optimizer import Engine
from vlm_merger.engine.ranks import longest_wait


class Sharded(Engine):
    def __init__(self, model: nn.Module, optimizer: torch.optim.AdamW, config: RunConfig, device: torch.device) -> None:
        """`model` is still on the CPU."""
        if not torch.cuda.is_available():
            deepspeed.ops.__compatible_ops__ = {}  # or its shared-memory all-reduce would be compiled, for two minutes
        settings = config.deepspeed_settings()
        if config.zero == 3:
            # One weight at a time goes to the GPU and is sharded there. `initialize` would first move them all.
            deepspeed.zero.Init(module=model, config_dict_or_path=settings, dtype=getattr(torch, config.dtype))
            for module in model.modules():
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, buffer.to(device))
        self.engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
        self.engine.seq_data_parallel_group.set_timeout(longest_wait())  # ZeRO's own group has NCCL's 10 minutes

    def forward(self, pack: Any, scale: float, ends_step: bool = True) -> Tensor:
        self.engine.set_gradient_accumulation_boundary(ends_step)
        return self.engine(pack, scale)

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss)

    def step(self) -> float | None:
        self.engine.step()
        return float(self.engine.get_global_grad_norm()) if self.engine.was_step_applied() else None

    def adam_states(self) -> list[dict[str, Tensor]]:
        """Also makes them reachable by parameter, which ZeRO-1 and 2 do for the first parameter group only."""
        sharded = self.engine.optimizer
        states = sharded.optimizer.state
        if self.engine.zero_optimization_stage() < 3:
            for parameters, flat in zip(sharded.bit16_groups, sharded.single_partition_of_fp32_groups, strict=True):
                zero.lazy_init_hp_params_optimizer_state(parameters, flat, states)
        return [state for state in states.values() if state]

    def whole(self, parameter: nn.Parameter, moment: str | None = None) -> Tensor:
        if moment:
            return zero.safe_get_full_optimizer_state(parameter, moment)
        if parameter.requires_grad:
            return zero.safe_get_full_fp32_param(parameter)
        with GatheredParameters(parameter):
            return parameter.detach().clone()

    def put(self, parameter: nn.Parameter, tensor: Tensor, moment: str | None = None) -> None:
        if hasattr(parameter, "ds_tensor"):  # ZeRO-3's own setter fails on a shard that is padded
            size, ranks = parameter.ds_tensor.numel(), dist.get_world_size()
            shard = F.pad(tensor.flatten(), (0, size * ranks - tensor.numel())).view(ranks, size)[dist.get_rank()]
            if moment:
                zero.safe_set_local_optimizer_state(parameter, shard, moment)
            else:
                zero.safe_set_local_fp32_param(parameter, shard)
        elif moment:
            zero.safe_set_full_optimizer_state(parameter, tensor, moment)
        else:
            zero.safe_set_full_fp32_param(parameter, tensor)

    def close(self) -> None:
        """Or DeepSpeed's hooks would keep the model for the life of the process."""
        self.engine.destroy()
