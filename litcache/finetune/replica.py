"""An objective and its optimiser under Lightning Fabric: on one device, copied to several, or sharded over them."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from lightning_fabric import Fabric
from lightning_fabric.strategies import ModelParallelStrategy  # type: ignore[attr-defined]
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from litcache.devices import choose_device, weight_dtype
from litcache.errors import LitCacheError
from litcache.finetune.examples import Example
from litcache.finetune.objective import Objective
from litcache.finetune.options import TrainingOptions
from litcache.finetune.schedule import micro_batches
from litcache.finetune.state import TrainingState
from litcache.launching import launch_fabric

_MOMENTS = ("exp_avg", "exp_avg_sq")
_MIXED = {torch.float32: "32-true", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}


def training_precision(given: str | int | None, device: torch.device) -> Any:
    """What is trained is float32 whatever is asked for, so "true" 16 bits mean the same as mixed."""
    if (dtype := weight_dtype(given)) is not None:
        return _MIXED[dtype]
    if device.type == "cuda":
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    return "bf16-mixed" if device.type == "cpu" and torch.cpu._is_amx_tile_supported() else "32-true"


def launch(options: TrainingOptions) -> Fabric:
    loop, device = options.loop, choose_device(options.loop.accelerator)
    strategy: Any = "auto" if loop.devices * loop.num_nodes == 1 else loop.strategy
    if strategy == "fsdp":
        strategy = ModelParallelStrategy(_shard, loop.devices * loop.num_nodes, tensor_parallel_size=1)
    precision = training_precision(loop.precision, device)
    return launch_fabric(
        accelerator=device.type, strategy=strategy, devices=loop.devices, num_nodes=loop.num_nodes, precision=precision
    )


def _shard(objective: Objective, mesh: Any) -> Objective:
    for module in (*objective.blocks(), objective):
        fully_shard(module, mesh=mesh["data_parallel"])
    return objective


def _whole(tensor: Tensor) -> Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def _like(tensor: Tensor, weight: Tensor) -> Tensor:
    if isinstance(weight, DTensor):
        return distribute_tensor(tensor.to(weight.device), weight.device_mesh, weight.placements)
    return tensor.to(weight.device, copy=True)


class Replica:
    """Every process must make the same calls, in the same order."""

    def __init__(self, fabric: Fabric, objective: Objective, options: TrainingOptions) -> None:
        self._fabric, self._objective, self._options = fabric, objective, options
        self._sharded = fabric.world_size > 1 and options.loop.strategy == "fsdp"
        objective.activation_checkpointing = options.loop.activation_checkpointing
        precision = training_precision(options.loop.precision, fabric.device)
        if precision == "32-true" and fabric.device.type != "cpu":  # there, the weights set the type of activations
            objective.float()
        self._module = fabric.setup_module(objective)
        self._weights = {name: weight for name, weight in objective.named_parameters() if weight.requires_grad}
        self._scaler = getattr(fabric.strategy.precision, "scaler", None)
        groups = [
            {"params": [w for w in self._weights.values() if (w.ndim == 2) == decays], "weight_decay": rate}
            for decays, rate in ((True, options.loop.weight_decay), (False, 0.0))
        ]
        fused = self._scaler is None and not self._sharded and fabric.device.type in ("cpu", "cuda")
        adam = torch.optim.AdamW([group for group in groups if group["params"]], betas=(0.9, 0.95), fused=fused)
        self._optimizer: Any = fabric.setup_optimizers(adam)

    def step(self, batch: Sequence[Example], lr: float) -> float:
        """One optimiser step, in which every trained token counts the same. Returns the loss."""
        self._module.train()
        loss = self._mean_loss(batch)
        self._fabric.clip_gradients(
            self._module, self._optimizer, max_norm=self._options.train.max_norm, error_if_nonfinite=False
        )
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss

    @torch.no_grad()
    def validate(self, examples: Sequence[Example]) -> float:
        self._module.eval()
        loss = self._mean_loss(examples)
        for module in self._objective.modules() if self._sharded else ():
            getattr(module, "reshard", lambda: None)()  # only a backward pass would
        return loss

    def weights(self) -> dict[str, Tensor]:
        return {name: _whole(weight) for name, weight in self._weights.items()}

    def state(self, step: int, history: list[dict[str, float]]) -> TrainingState:
        tensors = {f"weights.{name}": weight for name, weight in self.weights().items()}
        for name, weight in self._weights.items():
            tensors |= {f"{kind}.{name}": _whole(value) for kind, value in self._optimizer.state[weight].items()}
        return TrainingState(step, tensors, history, self._scaler.state_dict() if self._scaler else {})

    @torch.no_grad()
    def restore(self, state: TrainingState) -> None:
        saved = {name: tensor.shape for name, tensor in state.tensors.items() if name.startswith("weights.")}
        if saved != {f"weights.{name}": weight.shape for name, weight in self._weights.items()}:
            raise LitCacheError(
                "The saved run trained other weights. Use the same model and options, or a new out_dir."
            )
        for name, weight in self._weights.items():
            weight.copy_(_like(state.tensors[f"weights.{name}"], weight))
            if (count := state.tensors.get(f"step.{name}")) is not None:
                moments = {kind: _like(state.tensors[f"{kind}.{name}"], weight) for kind in _MOMENTS}
                device = weight.device if self._optimizer.defaults["fused"] else "cpu"
                self._optimizer.state[weight] = moments | {"step": count.to(device, copy=True)}
        if self._scaler and state.scaler:
            self._scaler.load_state_dict(state.scaler)

    def _mean_loss(self, examples: Sequence[Example]) -> float:
        fabric, world = self._fabric, self._fabric.world_size
        size, tokens = self._options.train.micro_batch_size, 1024 if fabric.device.type == "cpu" else 4096
        shares = [micro_batches(examples[rank::world], size, tokens) for rank in range(world)]
        own, turns = shares[fabric.global_rank], max(map(len, shares))
        weight, total = sum(map(self._objective.weight, examples)), torch.zeros((), device=fabric.device)
        for turn in range(turns):
            waiting = world > 1 and not self._sharded and turn < turns - 1
            with fabric.no_backward_sync(self._module) if waiting else contextlib.nullcontext():
                # A process that has run out must still take part.
                loss = self._module(own[turn]) / weight if turn < len(own) else self._module(list(examples[:1])) * 0
                if torch.is_grad_enabled():
                    fabric.backward(loss * world)  # gradients are averaged over processes
            total += loss.detach()
        summed: Any = fabric.all_reduce(total, reduce_op="sum")
        return float(summed)
