"""The policy's modules put together, as functions of tensors."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from gymnasium.spaces import Space
from torch import Tensor, nn

from vecpg.config.options import check_options
from vecpg.envs.actions import ActionCodec
from vecpg.envs.isolation.global_generators import RngStreams
from vecpg.envs.observations import ObservationCodec
from vecpg.errors import InputError, VecpgError
from vecpg.policy.distribution import Distribution
from vecpg.policy.images import min_image_weights
from vecpg.policy.memory import state_size
from vecpg.policy.networks import (
    MLP,
    Network,
    Normaliser,
    ObservationNormaliser,
    UserNetwork,
    torch_threads,
)
from vecpg.policy.trunk import Inputs, Trunk

Module = nn.Module | Callable[[], nn.Module] | None

ROLES = "encoder", "actor", "critic"

_WORK_PER_PIXEL = 250
_owners: "WeakValueDictionary[int, Model]" = WeakValueDictionary()  # by the id of a user's tensor


class ActionEvaluation(NamedTuple):
    """The entries of a network that was not asked for are None."""

    log_probs: Any
    entropies: Any
    values: Any  # in the critic's own units
    features: Any  # the actor's input


class Model(nn.Module):
    """An actor, a critic, what they share, and the statistics that scale their numbers.

    With a `time_limit` it observes the time left, as `finite-horizon` training needs, and when
    `masked` it needs a mask at every step. `encoder`, `actor` and `critic` are a user's modules,
    or functions that make them. `initialise=False` saves time where weights will be loaded.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        hidden_sizes: Sequence[int] = (64, 64),
        critic_hidden_sizes: Sequence[int] | None = None,
        activation: str = "tanh",
        initial_std: float = 1.0,
        memory: str = "none",
        memory_size: int = 64,
        actor_keys: Sequence[str] | None = None,
        critic_keys: Sequence[str] | None = None,
        time_limit: int | None = None,
        masked: bool = False,
        encoder: Module = None,
        actor: Module = None,
        critic: Module = None,
        seed: int = 0,
        initialise: bool = True,
    ) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        given = {
            "hidden_sizes": hidden_sizes,
            "critic_hidden_sizes": critic_hidden_sizes,
            "activation": activation,
            "memory": memory,
            "memory_size": memory_size,
            "actor_keys": actor_keys,
            "critic_keys": critic_keys,
        }
        own = check_options(given | {"max_episode_steps": time_limit, "initial_std": initial_std})
        self.time_limit: int | None = own.get("max_episode_steps")
        self.hidden_sizes: tuple[int, ...] = own["hidden_sizes"]
        self.activation: str = own["activation"]
        # With the spaces and a user's modules, these make the same model again.
        self.settings = {name: own.get(name) for name in given}
        self.settings |= {"time_limit": self.time_limit, "masked": masked}
        self.action_codec = actions = ActionCodec(action_space)
        self.observation_codec = codec = ObservationCodec(
            observation_space,
            self.time_limit,
            own.get("actor_keys"),
            own.get("critic_keys"),
            actions.logits * masked,
            state_size(memory, own["memory_size"]),
        )
        # On one thread, so that a seed gives the same start whatever the number of cores.
        with RngStreams(seed), torch_threads(1), torch.no_grad():
            made = {"encoder": encoder, "actor": actor, "critic": critic}
            modules = {role: _made(role, own) for role, own in made.items() if own is not None}
            self.user_modules = tuple(modules)
            self._take_over(list(modules.values()))
            try:
                self._build(modules, own, initialise)
            except VecpgError:
                raise
            except Exception as error:
                if not modules:
                    raise
                raise InputError(
                    f"your {' or '.join(modules)} raised {error!r} on a batch of two blank "
                    f"observations of {observation_space}"
                ) from error
        self.distribution = Distribution(actions)
        self.observation_normaliser = ObservationNormaliser(codec.features)
        self.value_normaliser = Normaliser(1)
        self.seed = seed
        # Roughly the multiply-adds of one pass through all networks.
        self.multiply_adds_per_row = sum(
            own.numel() for own in self.parameters()
        ) + _WORK_PER_PIXEL * sum(part.entries for part in codec.images)
        self.eval()  # acting and learning must see the same function, so there is no dropout
        for module in self.modules():
            if isinstance(module, nn.RNNBase):  # cuDNN differentiates these only in training mode
                module.train().dropout = 0.0

    def _take_over(self, modules: list[nn.Module]) -> None:
        """A user's module is trained in place. A policy that had it before is left with a copy."""
        together = nn.ModuleList(modules)
        self._users_tensors = [*together.parameters(), *together.buffers()]
        for tensor in self._users_tensors:
            # A policy whose construction failed has no critic, and needs no copy.
            if (owner := _owners.get(id(tensor))) not in (None, self) and hasattr(owner, "critic"):
                owner._switch_to_copies()
            _owners[id(tensor)] = self
        together.cpu().eval()

    def _switch_to_copies(self) -> None:
        places = {"encoder": (self.trunk, "encoder"), "actor": (self.actor, "module")}
        places["critic"] = self.critic, "module"
        copies = copied({role: getattr(*places[role]) for role in self.user_modules})
        for role, module in copies.items():
            setattr(*places[role], module)
        while self._users_tensors:
            _owners.pop(id(self._users_tensors.pop()), None)

    def _build(
        self, modules: dict[str, nn.Module], options: dict[str, Any], initialise: bool
    ) -> None:
        actions, own = self.action_codec, ("actor" in modules, "critic" in modules)
        memory = options["memory"], options["memory_size"]
        self.trunk = Trunk(self.observation_codec, modules.get("encoder"), *memory, own)
        blanks = self.trunk(self.trunk.blank_inputs())

        def network(role: str, blank: Any, hidden: Any, outputs: int, gaussians: int) -> Network:
            if role not in modules:
                return MLP(
                    [blank.shape[1], *hidden, outputs], self.activation, gaussians, initialise
                )
            made = UserNetwork(modules[role], role, outputs, gaussians)
            made(blank)  # which checks it, and sizes any lazy layer
            return made

        gaussians = actions.outputs - actions.logits
        self.actor = network("actor", blanks[0], self.hidden_sizes, actions.outputs, gaussians)
        hidden = options.get("critic_hidden_sizes", self.hidden_sizes)
        self.critic = network("critic", blanks[1], hidden, 1, 0)
        if self.actor.log_std is not None:
            self.actor.log_std.fill_(options["initial_std"]).log_()

    @property
    def device(self) -> torch.device:
        return self.critic.head.weight.device

    @property
    def normalises_observations(self) -> bool | None:
        """Whether its weights were trained on normalised observations; None if either would do."""
        if not self.observation_normaliser.is_empty:
            return True
        is_trained = not (self.actor.is_new and self.critic.is_new)
        return False if is_trained and self.observation_codec.normalised.any() else None

    def weight_groups(self) -> list[list[nn.Parameter]]:
        """The trained parameters of the actor alone, of the critic alone, and the shared ones."""
        actor, critic = set(self.actor.parameters()), set(self.critic.parameters())
        shared = (actor & critic) | set(self.trunk.parameters())
        return [
            [own for own in self.parameters() if own in group and own.requires_grad]
            for group in (actor - shared, critic - shared, shared)
        ]

    def acting_tensors(self) -> list[Tensor]:
        """All that `draw` depends on, but for the normaliser."""
        modules = nn.ModuleList([self.trunk, self.actor])
        return [own.data for own in itertools.chain(modules.parameters(), modules.buffers())]

    def inputs(self, rows: Tensor, numbers: Any) -> Inputs:
        """`numbers` are the observation normaliser's, on the device of the rows."""
        return Inputs.of(self.observation_codec, rows, numbers)

    def draw(self, inputs: Inputs, noise: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Samples, their log-probabilities, and the memory's next state."""
        features, state = self.trunk.for_actor(inputs)
        outputs = self.actor.forward(features)
        return *self.distribution.sample(outputs, self.actor.log_std, inputs.mask, noise), state

    def most_likely(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        features, state = self.trunk.for_actor(inputs)
        return self.distribution.most_likely(self.actor.forward(features), inputs.mask), state

    def evaluate_actions(
        self, inputs: Inputs, actions: Tensor | None, steps: int = 1, critic: bool = True
    ) -> ActionEvaluation:
        """Score `actions`, if there are any. `steps` is as in `Memory`."""
        features, seen = self.trunk.forward(inputs, steps, actions is not None, critic)
        scores: tuple[Any, Any] = None, None
        if actions is not None:
            outputs = self.actor.forward(features)
            scores = self.distribution.score(outputs, self.actor.log_std, inputs.mask, actions)
        return ActionEvaluation(
            *scores, self.critic.forward(seen)[:, 0] if critic else None, features
        )


def _made(role: str, given: Any) -> nn.Module:
    module = given() if callable(given) and not isinstance(given, nn.Module) else given
    if not isinstance(module, nn.Module):
        raise InputError(
            f"{role} must be a torch.nn.Module, or a function that makes one; got {module!r}"
        )
    return module


def copied(modules: dict[str, Any]) -> dict[str, Any]:
    """Copies of a user's modules, with the same ties between them. Functions stay as they are."""
    instances = {role: module for role, module in modules.items() if isinstance(module, nn.Module)}
    # Torch cannot copy a tensor that was computed from weights, such as weight_norm leaves behind.
    memo = {
        id(value): value.detach().clone()
        for module in nn.ModuleList(instances.values()).modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        return modules | deepcopy(instances, memo)
    except Exception as error:
        raise InputError(
            f"your {' or '.join(instances)} cannot be copied for a second policy ({error}). Pass a "
            "function that makes it."
        ) from error


def min_weights(
    codec: ObservationCodec, outputs: int, options: Mapping[str, Any], roles: Collection[str]
) -> int:
    """A lower bound on the weights of a model with a user's modules in these roles."""
    is_serial = "encoder" in roles or options["memory"] != "none"
    actor_inputs = 1 if "encoder" in roles else codec.actor.stop
    critic_inputs = 1 if is_serial else codec.critic.stop - codec.critic.start
    weights = codec.features
    if options["memory"] != "none":
        weights += 3 * options["memory_size"] * (options["memory_size"] + actor_inputs)
        actor_inputs = options["memory_size"]
    critic_hidden = options.get("critic_hidden_sizes")
    networks = {
        "actor": [actor_inputs, *options["hidden_sizes"], outputs],
        "critic": [
            critic_inputs,
            *(options["hidden_sizes"] if critic_hidden is None else critic_hidden),
            1,
        ],
    }
    for role in networks.keys() - roles:
        weights += sum(map(math.prod, itertools.pairwise(networks[role])))
    return weights + (0 if roles else sum(map(min_image_weights, codec.images)))
