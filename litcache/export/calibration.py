"""Running a text through a model block by block, to learn what inputs each layer gets before it is rounded.

The text goes twice: through the float model, and through the model as it has been rounded so far.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.export.feedback import InputMoments
from litcache.export.merged import MergedWeights
from litcache.gpt import GPT
from litcache.model.mlp import MixtureOfExperts
from litcache.model.step import Step
from litcache.ops.experts import Experts, Projection, Routing, route
from litcache.ops.packed import Weight

# Rounds some rows of the named parameter, from the given row on, and returns the values that they then have.
Rounder = Callable[[str, int, Tensor, InputMoments], Tensor]


class _LayerCall(NamedTuple):
    """What a block has given to a linear layer or, with the last three, to its experts."""

    weight: Weight
    x: Tensor
    scores: Tensor | None = None
    experts: Experts | None = None
    routing: Routing | None = None


class _Reached(Exception):
    """Ends a block's forward pass at the layer whose input is wanted."""


class _Listener(ops.Operators):
    """The reference operators, which also note each layer's input, and may stop at the layer that has `last`."""

    def __init__(self, last: Tensor | None = None) -> None:
        super().__init__()
        self.calls: list[_LayerCall] = []
        self._last = last

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        self._note(_LayerCall(weight, x))
        return ops.REFERENCE.linear(x, weight, bias)

    def experts(self, x: Tensor, scores: Tensor, experts: Experts, routing: Routing) -> Tensor:
        self._note(_LayerCall(experts.up.weight, x, scores, experts, routing))
        return ops.REFERENCE.experts(x, scores, experts, routing)

    def _note(self, call: _LayerCall) -> None:
        self.calls.append(call)
        if call.weight is self._last:
            raise _Reached


class _HiddenStates:
    """The text's windows on their way through one of the two models. It holds the input of the current block."""

    def __init__(self, model: GPT, steps: Sequence[Step], inputs: Sequence[Tensor]) -> None:
        self._model = model
        self._steps = [replace(step, shared={}) for step in steps]
        self._inputs = list(inputs)
        self._index = 0

    def calls(self, block: nn.Module) -> list[_LayerCall]:
        """All of the block's calls for the first window, in order."""
        listener = _Listener()
        self._run(block, 0, listener, keeps_keys=False)
        return listener.calls

    def calls_of(self, block: nn.Module, name: str) -> Iterator[_LayerCall]:
        """For each window, the call of the layer with this parameter."""
        for window in range(len(self._steps)):
            listener = _Listener(block.get_parameter(name))
            try:
                self._run(block, window, listener, keeps_keys=False)
            except _Reached:
                yield listener.calls[-1]

    def advance(self, block: nn.Module) -> None:
        """Takes every window through the block, which makes them the inputs of the next."""
        for window in range(len(self._steps)):
            self._inputs[window] = self._run(block, window, ops.REFERENCE, keeps_keys=True)
        self._index += 1

    def _run(self, block: nn.Module, window: int, operators: ops.Operators, *, keeps_keys: bool) -> Tensor:
        """Runs the block on one window.

        Later blocks may share its keys, and must not get those from before it is wholly rounded. So only a run with
        `keeps_keys` leaves them in the window's step.
        """
        step = self._steps[window]
        if not keeps_keys:
            step = replace(step, shared=dict(step.shared))
        rope = self._model.ropes[self._index]
        with ops.using(operators):
            rotation = rope.rotation(step.positions, step.long_rope) if rope else None
            output: Tensor = block(self._inputs[window], rotation, self._model.mha, step)
        return output


class Calibration:
    """Takes a model's blocks in order. Between them it keeps only the text's activations, never a weight.

    Args:
        windows: The ids of each piece of the text.
    """

    def __init__(self, weights: MergedWeights, windows: Sequence[Tensor]) -> None:
        self._weights = weights
        steps, inputs = _embedded(weights, windows)
        self._exact = _HiddenStates(weights.model, steps, inputs)
        self._rounded = _HiddenStates(weights.model, steps, inputs)

    def round_block(self, index: int, names: Collection[str], rounder: Rounder) -> None:
        """Gives `rounder` those of the named matrices that the block multiplies with, in the order of their use."""
        prefix = f"transformer.h.{index}"
        block = self._weights.module(prefix, rows_of={})
        rounded = copy.deepcopy(block)

        def round_in_block(name: str, first_row: int, rows: Tensor, moments: InputMoments) -> Tensor:
            return rounder(f"{prefix}.{name}", first_row, rows, moments)

        names_by_id = {id(weight): name for name, weight in block.named_parameters() if f"{prefix}.{name}" in names}
        for stage in _stages(self._exact.calls(block), names_by_id):
            layers = [names_by_id[id(call.weight)] for call in stage]
            # The text runs up to this stage again, since the earlier ones have just been rounded.
            exact_calls = self._exact.calls_of(block, layers[0])
            rounded_calls = self._rounded.calls_of(rounded, layers[0])
            pairs = zip(exact_calls, rounded_calls, strict=True)
            if stage[0].experts is None:
                _round_linear_layers(rounded, layers, pairs, round_in_block)
            else:
                mixture = layers[0].rpartition(".")[0]
                _round_experts(rounded, mixture, list(pairs), round_in_block)
        self._exact.advance(block)
        self._rounded.advance(rounded)


def _embedded(weights: MergedWeights, windows: Sequence[Tensor]) -> tuple[list[Step], list[Tensor]]:
    """Each window's step, and its input to the first block. Of the embeddings, only the text's own rows are read."""
    used, renumbered = torch.cat(list(windows)).unique(return_inverse=True)
    model = copy.deepcopy(weights.model)
    transformer = model.transformer
    transformer.add_module("wte", weights.module("transformer.wte", rows_of={"weight": used}))
    for name, rows_of in (("wpe", {}), ("layer_embeddings", {"table.weight": used})):
        if getattr(transformer, name) is not None:
            transformer.add_module(name, weights.module(f"transformer.{name}", rows_of))

    steps = []
    inputs = []
    for ids in renumbered.split([len(window) for window in windows]):
        step = Step.whole(ids[None], model.long_rope_after)
        x = model.embed(step)
        if transformer.layer_embeddings is not None:
            step = replace(step, layer_embeddings=transformer.layer_embeddings(x, step.tokens))
        steps.append(step)
        inputs.append(x)
    return steps, inputs


def _stages(calls: Sequence[_LayerCall], wanted_ids: Collection[int]) -> list[list[_LayerCall]]:
    """Groups the calls of layers that have the same input, and so the same moments. Experts stand alone."""
    stages: dict[int, list[_LayerCall]] = {}
    for call in calls:
        if id(call.weight) in wanted_ids:
            stages.setdefault(id(call.x if call.experts is None else call), []).append(call)
    return list(stages.values())


def _round_linear_layers(
    block: nn.Module, names: Sequence[str], pairs: Iterable[tuple[_LayerCall, _LayerCall]], rounder: Rounder
) -> None:
    """Takes layers that have the same input. `pairs` has each window's call in the float and in the rounded model."""
    moments = InputMoments(block.get_parameter(names[0]).size(1))
    for exact_call, rounded_call in pairs:
        moments.add(exact_call.x.flatten(0, -2), rounded_call.x.flatten(0, -2))
    for name in names:
        weight = block.get_parameter(name)
        weight.copy_(rounder(name, 0, weight, moments))


def _round_experts(
    block: nn.Module, prefix: str, pairs: Sequence[tuple[_LayerCall, _LayerCall]], rounder: Rounder
) -> None:
    """Takes one expert at a time, with the tokens that the rounded model sends to it, weighted by their shares."""
    mixture = block.get_submodule(prefix)
    exact_call, rounded_call = pairs[0]
    assert isinstance(mixture, MixtureOfExperts)
    assert exact_call.experts and rounded_call.experts and rounded_call.routing
    exact = torch.cat([call.x.flatten(0, -2) for call, _ in pairs])
    rounded = torch.cat([call.x.flatten(0, -2) for _, call in pairs])
    scores = torch.cat([call.scores.flatten(0, -2) for _, call in pairs if call.scores is not None])
    shares, chosen = route(scores, rounded_call.routing)

    def round_layers(names: Sequence[str], expert: int, x: Tensor, z: Tensor) -> None:
        moments = InputMoments(x.size(-1))
        moments.add(x, z)
        for name in names:
            weight = mixture.get_parameter(name).unflatten(0, (scores.size(-1), -1))[expert]
            weight.copy_(rounder(f"{prefix}.{name}", expert * len(weight), weight, moments))

    for expert in range(scores.size(-1)):
        tokens, rank = torch.where(chosen == expert)
        share = shares[tokens, rank, None]
        round_layers(mixture.first_layers, expert, exact[tokens] * share, rounded[tokens] * share)
        exact_hidden = _hidden(exact[tokens], exact_call.experts, expert, mixture.hidden)
        rounded_hidden = _hidden(rounded[tokens], rounded_call.experts, expert, mixture.hidden)
        round_layers(["experts_proj"], expert, exact_hidden * share, rounded_hidden * share)


def _hidden(x: Tensor, experts: Experts, expert: int, size: int) -> Tensor:
    """The input of one expert's last layer."""
    rows = slice(expert * size, (expert + 1) * size)

    def project(inputs: Tensor, layer: Projection) -> Tensor:
        if layer is experts.down:  # skipped, so that its input comes out
            return inputs
        assert isinstance(layer.weight, Tensor)
        return ops.REFERENCE.linear(inputs, layer.weight[rows], None if layer.bias is None else layer.bias[rows])

    return ops.REFERENCE.through_experts(x, experts, project)
