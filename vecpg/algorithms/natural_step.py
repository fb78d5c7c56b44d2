"""The natural step: one step of the actor per rollout, whose length is a set KL divergence."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vecpg.algorithms.kronecker import KroneckerFactors
from vecpg.algorithms.timeout_bias import Scalar
from vecpg.engines.interface import ActorPasses, Batch
from vecpg.engines.torch.placement import on_device
from vecpg.kernels.jit import RowIndices
from vecpg.policy.distribution import ActorOutputs
from vecpg.policy.networks import MLP, torch_threads
from vecpg.policy.policy import Policy
from vecpg.system.distributed import ProcessGroup
from vecpg.system.files import finite_floats
from vecpg.system.splitting import threads_for

MOMENTUM = 0.5
KL_TOLERANCE = 0.1  # as the log of the ratio to the target

# A rollout is quiet if its advantages have under this fraction of their recent variance, as when a
# good policy happens not to fail. A full step on such noise would undo what the failures taught.
QUIET_VARIANCE = 0.5
_MIN_QUIET_KL = 1 / 30  # as a fraction of the target
_VARIANCE_DECAY = 0.95
_MAX_VARIANCE_RISE = 1e4  # so that one freak reward is soon forgotten

# Short steps change the Fisher matrix little, so after the early ones only every fourth renews it.
_EARLY_STEPS, _FISHER_PERIOD = 16, 4
_LOG_STD_FISHER = 2.0  # exact, for a Gaussian
_MAX_TRIALS, _TRIALS_ON_A_DEVICE = 10, 4
_MAX_LOG_CHANGE = math.log(8)  # of the length, from one trial to the next
_MAX_OVERSHOOT = math.log(3)  # a search that ends further above its target takes no step
_MIN_PROBABILITY = 0.01  # for the step's length, no action counts as less likely
_OPERATIONS_PER_PASS = 8  # each is too short to share out unless a whole pass is long
_TINY = 1e-30


class Move(NamedTuple):
    """What one step is to do. For a batch of tensors, the rows are tensors too."""

    earlier_steps: int
    is_long: bool  # then the Fisher matrix of earlier steps is out of date
    rows: RowIndices  # for the gradient
    sample_rows: RowIndices  # on which the Fisher matrix and the KL are measured
    target_kl: float
    advantage_variance: Scalar | None  # in reward units; with it, a quiet rollout's step is shorter
    limit_std: Callable[[], None]  # part of the move, so that the KL allows for it


class _Sample(NamedTuple):
    rows: RowIndices
    valid: Tensor
    mask: Tensor | None


class NaturalStep:
    """Trains an actor that is a plain MLP.

    A vector of the actor's size holds each layer as [outputs, inputs + 1] with the bias last, and
    then the log standard deviations.
    """

    def __init__(
        self, policy: Policy, device: torch.device, cores: int, process_group: ProcessGroup
    ) -> None:
        assert isinstance(policy.actor, MLP)
        self._policy, self._actor = policy, policy.actor
        self._device, self._cores, self._process_group = device, cores, process_group
        is_tabular = policy.actor.log_std is None and not policy.observation_codec.normalised.any()
        self._factors = KroneckerFactors(policy.actor.sizes, is_tabular, device, process_group)
        self._gradient = _ActorVector(policy.actor, device)
        self._direction = _ActorVector(policy.actor, device)
        self._velocity = _ActorVector(policy.actor, device)
        self._recent_variance = torch.zeros((), device=device)
        self._is_new = True
        self.kl = torch.zeros((), device=device)  # that the latest step made

    def take(self, batch: Batch, move: Move, passes: ActorPasses) -> None:
        """Step along the natural gradient, with momentum."""
        multiply_adds = len(move.sample_rows) * len(self._gradient.flat)
        threads = threads_for(multiply_adds // _OPERATIONS_PER_PASS, self._cores)
        with torch_threads(threads), torch.no_grad():
            sample = self._sample(batch, move.sample_rows)
            is_due = move.earlier_steps < _EARLY_STEPS or move.earlier_steps % _FISHER_PERIOD == 0
            if is_due or move.is_long or self._is_new:
                self._factors.update(passes.layer_signals(sample.rows), sample.valid)
                self._is_new = False
            passes.sum_gradients(move.rows)
            self._read_gradient()
            self._velocity.flat.mul_(MOMENTUM).add_(self._unit_direction())
            self.kl = self._search(passes, sample, move)

    def state(self) -> dict[str, np.ndarray]:
        return {key: tensor.numpy(force=True).copy() for key, tensor in self._state().items()}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """After a run with Adam there is no such state, and the step starts afresh."""
        if arrays.keys().isdisjoint(self._state()):
            return
        for key, tensor in self._state().items():
            stored = finite_floats(arrays[key], tensor.shape, "the natural step's state")
            tensor.copy_(torch.as_tensor(stored))
        self._factors.forget_inverses()
        self._is_new = not arrays["natural/factors"].any()

    def _state(self) -> dict[str, Tensor]:
        return {
            "natural/factors": self._factors.sums,
            "natural/velocity": self._velocity.flat,
            "natural/recent_variance": self._recent_variance,
        }

    def _sample(self, batch: Batch, rows: RowIndices) -> _Sample:
        codec, device = self._policy.observation_codec, self._device
        mask = on_device(batch.observations[rows, codec.mask], device) if codec.mask_size else None
        return _Sample(rows, on_device(batch.valid[rows], device), mask)

    def _read_gradient(self) -> None:
        for parameter, view in self._gradient.by_parameter():
            if parameter.requires_grad and parameter.grad is not None:
                view.copy_(parameter.grad)
            else:
                view.zero_()
        self._process_group.all_reduce(self._gradient.flat)

    def _unit_direction(self) -> Tensor:
        """The loss's natural gradient, scaled to a length of 1 under the damped Fisher matrix."""
        gradient, direction = self._gradient, self._direction
        # Its scale is divided out below. Doing that now keeps float32 from overflowing.
        gradient.flat.div_(gradient.flat.abs().max() + _TINY)
        for layer, matrix in enumerate(gradient.layers):
            direction.layers[layer].copy_(self._factors.solve(layer, matrix))
        torch.div(gradient.log_std, _LOG_STD_FISHER, out=direction.log_std)
        for parameter, view in direction.by_parameter():
            if not parameter.requires_grad:
                view.zero_()
        return direction.flat * (gradient.flat @ direction.flat).clamp(min=_TINY).rsqrt()

    def _search(self, passes: ActorPasses, sample: _Sample, move: Move) -> Tensor:
        """Search for the step's length that makes the target KL, and return the KL that it made."""
        if not move.target_kl:
            return torch.zeros_like(self.kl)
        parts = [
            (parameter.data, parameter.data.clone(), velocity)
            for parameter, velocity in self._velocity.by_parameter()
            if parameter.requires_grad
        ]
        before = self._outputs(passes, sample)
        search = _LengthSearch(move.target_kl * self._share_of_target(move.advantage_variance))
        is_on_cpu = self._device.type == "cpu"
        for _ in range(_MAX_TRIALS if is_on_cpu else _TRIALS_ON_A_DEVICE):
            length = search.log_length.exp()
            for weights, start, velocity in parts:
                torch.addcmul(start, velocity, length, value=-1, out=weights)
            move.limit_std()
            kl, distance = self._divergences(before, self._outputs(passes, sample), sample)
            error = search.advance(distance)
            # A device would have to wait for this look.
            if is_on_cpu and (abs(error) < KL_TOLERANCE or not distance):
                return kl
        is_too_far = error > _MAX_OVERSHOOT
        for weights, start, _ in parts:
            weights.copy_(start.where(is_too_far, weights))
        return kl.masked_fill(is_too_far, 0)

    def _share_of_target(self, advantage_variance: Scalar | None) -> Tensor:
        """1, or less for a quiet rollout. Takes this variance into the recent one."""
        recent = self._recent_variance
        if advantage_variance is None:
            return torch.ones_like(recent)
        variance = torch.zeros_like(recent).add_(advantage_variance).clamp(_TINY, 1 / _TINY)
        counted = variance.minimum(_MAX_VARIANCE_RISE * recent).where(recent > 0, variance)
        recent.lerp_(counted, 1 - _VARIANCE_DECAY)
        return (variance / (QUIET_VARIANCE * recent)).clamp(_MIN_QUIET_KL, 1)

    def _outputs(self, passes: ActorPasses, sample: _Sample) -> ActorOutputs:
        return self._policy.distribution.split_outputs(
            passes.outputs(sample.rows), self._actor.log_std, sample.mask
        )

    def _divergences(
        self, before: ActorOutputs, after: ActorOutputs, sample: _Sample
    ) -> tuple[Tensor, Tensor]:
        """KL(before ‖ after), and the distance that the target limits: means over all ranks.

        The two are equal unless the policy is nearly deterministic. Then the KL hardly sees the
        logits of unlikely actions, and a step of the target KL could move them without bound.
        """
        terms = before.kl_to(after), after.kl_to(before), before.log_prob_change(after)
        sums = torch.stack([*terms, sample.valid]).where(sample.valid, 0.0).sum(1)
        self._process_group.all_reduce(sums)
        kl, reverse_kl, log_prob_change = sums[:-1].clamp(min=0) / sums[-1].clamp(min=1)
        return kl, kl.maximum(reverse_kl / 2).maximum(_MIN_PROBABILITY * log_prob_change / 2)


class _LengthSearch:
    """The secant method on log KL over log length, without a branch on any value."""

    def __init__(self, target_kl: Tensor) -> None:
        self._log_target = target_kl.log()
        self.log_length = (2 * target_kl).log() / 2  # a small step of length s makes a KL of s² / 2
        self._previous: tuple[Tensor, Tensor] | None = None

    def advance(self, kl: Tensor) -> Tensor:
        """Take the KL at `log_length`, and choose the next length. Returns log(kl / target)."""
        error = kl.nan_to_num(math.inf).clamp(_TINY, 1 / _TINY).log() - self._log_target
        slope: Tensor | float = 2.0
        if self._previous:
            log_length, previous_error = self._previous
            slope = (error - previous_error) / (self.log_length - log_length)
            slope = slope.nan_to_num(2.0).clamp(1, 20)
        self._previous = self.log_length, error
        self.log_length = self.log_length - (error / slope).clamp(-_MAX_LOG_CHANGE, _MAX_LOG_CHANGE)
        return error


class _ActorVector:
    """A number for each of an actor's weights, in one flat tensor."""

    def __init__(self, actor: MLP, device: torch.device) -> None:
        self._actor = actor
        shapes = [(layer.out_features, layer.in_features + 1) for layer in actor.linear_layers]
        lengths = [*map(math.prod, shapes), 0 if actor.log_std is None else len(actor.log_std)]
        self.flat = torch.zeros(sum(lengths), dtype=torch.float32, device=device)
        *pieces, self.log_std = self.flat.split(lengths)
        self.layers = [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]
        self._views = [self.log_std] if len(self.log_std) else []
        self._views += [view for layer in self.layers for view in (layer[:, :-1], layer[:, -1])]

    def by_parameter(self) -> Iterator[tuple[nn.Parameter, Tensor]]:
        return zip(self._actor.parameters(), self._views, strict=True)
