"""An objective and its optimiser under Lightning Fabric: on one device, copied to several, or sharded over them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from lightning_fabric import Fabric
from lightning_fabric.strategies import ModelParallelStrategy  # type: ignore[attr-defined]
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from litcache.devices import choose_device, weight_dtype
from litcache.errors import LitCacheError
from litcache.finetune.examples import Example
from litcache.finetune.objective import Objective
from litcache.finetune.options import TrainingOptions
from litcache.finetune.schedule import micro_batches
from litcache.finetune.state import WEIGHTS_PREFIX, Metrics, TrainingState
from litcache.launching import launch_fabric

_MOMENTS = ("exp_avg", "exp_avg_sq")
_MIXED = {torch.float32: "32-true", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}
_MICRO_BATCH_TOKENS_ON_CPU = 1024
_MICRO_BATCH_TOKENS_ELSEWHERE = 4096


def training_precision(given: str | int | None, device: torch.device) -> Any:
    """Returns Fabric's name for the precision. Trained weights are always float32, so "true" 16 bits mean mixed."""
    if (dtype := weight_dtype(given)) is not None:
        return _MIXED[dtype]
    if device.type == "cuda":
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    if device.type == "cpu" and torch.cpu._is_amx_tile_supported():  # noqa: SLF001  (it has no public name)
        return "bf16-mixed"
    return "32-true"


def launch(options: TrainingOptions) -> Fabric:
    """Starts the other processes, if the options ask for any."""
    loop = options.loop
    device = choose_device(loop.accelerator)
    processes = loop.devices * loop.num_nodes
    strategy: Any = "auto" if processes == 1 else loop.strategy
    if strategy == "fsdp":
        strategy = ModelParallelStrategy(_shard, processes, tensor_parallel_size=1)
    precision = training_precision(loop.precision, device)
    return launch_fabric(
        accelerator=device.type, strategy=strategy, devices=loop.devices, num_nodes=loop.num_nodes, precision=precision
    )


def _shard(objective: Objective, mesh: Any) -> Objective:
    for module in (*objective.blocks(), objective):
        fully_shard(module, mesh=mesh["data_parallel"])
    return objective


def _whole(tensor: Tensor) -> Tensor:
    """The whole of a tensor that may be sharded. Every process must ask for it."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def _placed_like(tensor: Tensor, weight: Tensor) -> Tensor:
    """A copy of a whole tensor, on the device of `weight` and sharded as that is."""
    if isinstance(weight, DTensor):
        return distribute_tensor(tensor.to(weight.device), weight.device_mesh, weight.placements)
    return tensor.to(weight.device, copy=True)


class Replica:
    """A replica is one process's objective and optimiser. Every process must make the same calls, in the same order."""

    def __init__(self, fabric: Fabric, objective: Objective, options: TrainingOptions) -> None:
        self._fabric = fabric
        self._objective = objective
        self._options = options
        self._sharded = fabric.world_size > 1 and options.loop.strategy == "fsdp"
        objective.activation_checkpointing = options.loop.activation_checkpointing
        precision = training_precision(options.loop.precision, fabric.device)
        if precision == "32-true" and fabric.device.type != "cpu":  # there, the weights set the type of activations
            objective.float()
        self._module = fabric.setup_module(objective)
        self._weights = {name: weight for name, weight in objective.named_parameters() if weight.requires_grad}
        self._scaler = getattr(fabric.strategy.precision, "scaler", None)
        self._optimizer: Any = fabric.setup_optimizers(self._new_optimizer())

    def step(self, batch: Sequence[Example], lr: float) -> float:
        """Takes one optimiser step, in which every trained token counts the same. Returns the loss."""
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
        for module in self._objective.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # otherwise only a backward pass would
        return loss

    def each_weight(self) -> Iterator[tuple[str, Tensor]]:
        """The trained weights, whole and one at a time. All processes must take as many of them."""
        for name, weight in self._weights.items():
            yield name, _whole(weight)

    def weights(self) -> dict[str, Tensor]:
        """Returns the trained weights in the first process, and an empty dict in the others."""
        return self._gathered(self._weights)

    def state(self, step: int, history: list[Metrics]) -> TrainingState:
        """The state to resume from. Only in the first process does it hold the tensors."""
        shards = {WEIGHTS_PREFIX + name: weight for name, weight in self._weights.items()}
        for name, weight in self._weights.items():
            for kind, value in self._optimizer.state[weight].items():
                shards[f"{kind}.{name}"] = value
        tensors = self._gathered(shards)
        scaler = self._scaler.state_dict() if self._scaler else {}
        return TrainingState(step, tensors, history, scaler)

    @torch.no_grad()
    def restore(self, state: TrainingState) -> None:
        saved = state.weights()
        if _shapes(saved) != _shapes(self._weights):
            raise LitCacheError(
                "The saved run trained other weights. Use the same model and options, or a new out_dir."
            )
        for name, weight in self._weights.items():
            weight.copy_(_placed_like(saved[name], weight))
            count = state.tensors.get(f"step.{name}")
            if count is None:  # this weight has never had a gradient
                continue
            moments = {kind: _placed_like(state.tensors[f"{kind}.{name}"], weight) for kind in _MOMENTS}
            count_device = weight.device if self._optimizer.defaults["fused"] else "cpu"
            self._optimizer.state[weight] = moments | {"step": count.to(count_device, copy=True)}
        if self._scaler and state.scaler:
            self._scaler.load_state_dict(state.scaler)

    def _gathered(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Gathers whole tensors on the CPU of the first process. A copy in every process would take too much memory."""
        kept = {}
        for name, tensor in tensors.items():
            whole = _whole(tensor)
            if self._fabric.is_global_zero:
                kept[name] = whole.cpu()
        return kept

    def _new_optimizer(self) -> torch.optim.AdamW:
        matrices = [weight for weight in self._weights.values() if weight.ndim == 2]
        others = [weight for weight in self._weights.values() if weight.ndim != 2]
        groups = [
            {"params": matrices, "weight_decay": self._options.loop.weight_decay},
            {"params": others, "weight_decay": 0.0},
        ]
        fused = self._scaler is None and not self._sharded and self._fabric.device.type in ("cpu", "cuda")
        return torch.optim.AdamW([group for group in groups if group["params"]], betas=(0.9, 0.95), fused=fused)

    def _mean_loss(self, examples: Sequence[Example]) -> float:
        """Runs this process's share of the examples, a micro-batch at a time. Outside `no_grad`, it adds gradients."""
        fabric = self._fabric
        shares = self._micro_batches_of_each_process(examples)
        own = shares[fabric.global_rank]
        turns = max(map(len, shares))
        total_weight = sum(map(self._objective.weight, examples))
        total = torch.zeros((), device=fabric.device)
        for turn in range(turns):
            accumulating = fabric.world_size > 1 and not self._sharded and turn < turns - 1
            with fabric.no_backward_sync(self._module) if accumulating else contextlib.nullcontext():
                # A process that has run out of examples must still take part in the collectives.
                has_work = turn < len(own)
                loss = self._module(own[turn]) / total_weight if has_work else self._module([examples[0]]) * 0
                if torch.is_grad_enabled():
                    fabric.backward(loss * fabric.world_size)  # gradients are averaged over processes
            total += loss.detach()
        summed: Any = fabric.all_reduce(total, reduce_op="sum")
        return float(summed)

    def _micro_batches_of_each_process(self, examples: Sequence[Example]) -> list[list[list[Example]]]:
        processes = self._fabric.world_size
        size = self._options.train.micro_batch_size
        tokens = _MICRO_BATCH_TOKENS_ON_CPU if self._fabric.device.type == "cpu" else _MICRO_BATCH_TOKENS_ELSEWHERE
        return [micro_batches(examples[rank::processes], size, tokens) for rank in range(processes)]


def _shapes(tensors: dict[str, Any]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
