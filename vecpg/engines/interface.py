"""What the learner and the collector ask of an engine. No algorithm lives inside one."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from vecpg.arrays import Array
from vecpg.envs.actions import ActionCodec
from vecpg.envs.observations import ObservationCodec, Origin
from vecpg.kernels.jit import Doubles2D, Flags, Floats, Floats2D, Floats3D, Ints, RowIndices

if TYPE_CHECKING:
    from torch import Tensor

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-5

# Indices into an update's totals, which are sums over samples. The KL is measured after the update,
# on as many samples as KL_SAMPLES says.
POLICY_LOSS, CLIPPED, ENTROPY, VALUE_LOSS, EXTRA_LOSS, KL, KL_SAMPLES = range(7)
TOTALS = 7


class Batch(NamedTuple):
    """A rollout with time and envs flattened into rows. The torch engine also takes tensors."""

    observations: Floats2D  # raw
    actions: Floats2D
    log_probs: Floats
    advantages: Floats
    targets: Floats  # in the critic's own units
    valid: Flags  # a plan for the compiled engine lists only valid rows


class Objective(NamedTuple):
    """The coefficients of the loss, and the limit on its gradient."""

    clip_coef: float  # infinite for an algorithm that does not clip
    ent_coef: float
    max_grad_norm: float


# With advantages of 1, the loss is then -log π.
LOG_PROB_OBJECTIVE = Objective(clip_coef=math.inf, ent_coef=0.0, max_grad_norm=math.inf)


class MinibatchPlan(NamedTuple):
    """The gradient steps of one network: step i uses `rows[bounds[i]:bounds[i + 1]]`.

    With memory, each of those starts a sequence of `span` rows that lie `stride` apart.
    """

    rows: RowIndices
    bounds: Ints
    learning_rate: float
    span: int = 1
    stride: int = 0


class AdamState(NamedTuple):
    """Adam's state for one parameter, in the same form under both engines."""

    mean: np.ndarray  # torch's exp_avg
    square: np.ndarray  # exp_avg_sq
    steps: np.ndarray | np.generic  # a scalar


class RolloutSlice(NamedTuple):
    """The part of a rollout buffer that an actor works on: envs `start` to `stop`."""

    observations: Floats3D
    actions: Floats3D  # holds noise until the actor replaces it with samples
    log_probs: Floats2D
    env_actions: Doubles2D  # the latest step's actions in the env's units, a row per env
    start: int
    stop: int


class Actor(Protocol):
    """Samples actions. It can be pickled, and then follows the original through `load`."""

    observation_codec: ObservationCodec
    action_codec: ActionCodec
    origin: Origin  # the policy's own array

    def refresh(self) -> None:
        """Use the policy's current weights, which another learner may have moved in memory."""

    def bind(self, rollout: RolloutSlice) -> Callable[[int], bool]:
        """A function that acts at one step, and returns whether all it computed was finite.

        It writes the memory's next state into the following row.
        """

    def arrays(self) -> list[NDArray[np.float32]]:
        """The weights and observation statistics that training changes."""

    def load(self, arrays: list[NDArray[np.float32]]) -> None:
        """Copy in another actor's `arrays`."""


class LayerSignals(NamedTuple):
    """What a linear layer contributes to the Fisher matrix, with a row per sample."""

    inputs: Tensor
    grads: Tensor  # of log π with respect to the layer's outputs, before the activation


class ActorPasses(Protocol):
    """Passes of an MLP actor over rows of one batch. The natural step is made from these."""

    def sum_gradients(self, rows: RowIndices) -> None:
        """Leave the summed loss's gradient in the parameters' `grad`, and add to the totals."""

    def layer_signals(self, rows: RowIndices) -> list[LayerSignals]:
        """For each layer, from the input up. It may overwrite `grad`."""

    def outputs(self, rows: RowIndices) -> Tensor:
        """The logits and means under the current weights, before any mask."""


# Takes the actor's step in place of a plan. An engine may train the critic at the same time.
ActorStep = Callable[[ActorPasses], None]


class Engine(Protocol):
    """Does the arithmetic of a policy's networks: forward pass, gradient and Adam step."""

    @property
    def actor(self) -> Actor: ...

    @property
    def shares_weights(self) -> bool:
        """Whether the actor and the critic train any weights in common."""

    def values(self, observations: Floats2D, rows: RowIndices, result: Floats) -> None:
        """Write the critic's output for each of `rows` into the same row of `result`."""

    def train(
        self,
        batch: Batch,
        objective: Objective,
        actor: MinibatchPlan | ActorStep,
        critic: MinibatchPlan,
    ) -> Array:
        """Run both plans with Adam, and return the totals.

        Each network's gradient is clipped separately, so that neither waits for the other. The
        last step's gradients stay in the parameters' `grad`. Ranks sum their gradients at each
        step. A parameter that does not require a gradient stays as it is.
        """

    def estimate_kl(self, batch: Batch, samples: MinibatchPlan) -> Array:
        """How far the actor has moved since it collected the batch, over all of a plan's rows.

        The batch is that of the latest `train`.
        Returns the sum of the samples' estimates of the KL divergence, and their number.
        """

    def moments(self) -> dict[Tensor, AdamState]:
        """A copy of the optimiser's state, by parameter."""

    def restore(self, moments: dict[Tensor, AdamState]) -> None:
        """Set the optimiser's state. A parameter that is left out starts afresh."""

    def holding_weights(self) -> AbstractContextManager[None]:
        """A block in which only the engine touches the weights, so they can keep its layout."""

    def close(self) -> None:
        """Leave the policy on the CPU, in torch's usual layout. The engine can be used again."""
