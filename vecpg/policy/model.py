"""The policy's modules put together: its construction, and its methods on tensors."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from gymnasium.spaces import Space
from torch import Tensor, nn

from vecpg import formulas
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

UserModule = nn.Module | Callable[[], nn.Module] | None  # a user's, or a function that makes it

ROLES = "encoder", "actor", "critic"

_MULTIPLY_ADDS_PER_PIXEL = 250
# The model that trains each of the users' tensors, by the tensor's id.
_owners: WeakValueDictionary[int, Model] = WeakValueDictionary()


class ActionEvaluation(NamedTuple):
    """A tensor with a row per sample in each field, or None if its network was not run."""

    log_probs: Any
    entropies: Any
    values: Any  # normalised, as the critic gives them
    features: Any  # the actor's input


class Model(nn.Module):
    """A trunk, an actor, a critic and their normalisers: what the engines run and train.

    Its subclass `Policy` adds the methods on raw observations, and documents the arguments.
    """

    def __init__(
        self,
        observation_space: Space[object],
        action_space: Space[object],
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
        encoder: UserModule = None,
        actor: UserModule = None,
        critic: UserModule = None,
        seed: int = 0,
        initialise: bool = True,
    ) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        architecture = {
            "hidden_sizes": hidden_sizes,
            "critic_hidden_sizes": critic_hidden_sizes,
            "activation": activation,
            "memory": memory,
            "memory_size": memory_size,
            "actor_keys": actor_keys,
            "critic_keys": critic_keys,
        }
        others = {"max_episode_steps": time_limit, "initial_std": initial_std}
        options = check_options(architecture | others)
        self.time_limit: int | None = options.get("max_episode_steps")
        self.hidden_sizes: tuple[int, ...] = options["hidden_sizes"]
        self.activation: str = options["activation"]
        self.seed = seed
        # Stored in the policy's file. With the spaces and a user's modules, they rebuild the model.
        self.settings = {name: options.get(name) for name in architecture}
        self.settings |= {"time_limit": self.time_limit, "masked": masked}
        self.action_codec = ActionCodec(action_space)
        self.observation_codec = codec = ObservationCodec(
            observation_space,
            self.time_limit,
            options.get("actor_keys"),
            options.get("critic_keys"),
            self.action_codec.num_logits if masked else 0,
            state_size(memory, options["memory_size"]),
        )
        # On one thread, so that a seed gives the same weights whatever the number of cores.
        with RngStreams(seed), torch_threads(1), torch.no_grad():
            modules = _instantiate({"encoder": encoder, "actor": actor, "critic": critic})
            self.user_modules = tuple(modules)
            self._user_tensors = _release_from_owners(modules)
            try:
                self._build_networks(modules, options, initialise)
            except Exception as error:
                if isinstance(error, VecpgError) or not modules:
                    raise
                raise InputError(
                    f"your {' or '.join(modules)} raised {error!r} on a batch of two blank "
                    f"observations of {observation_space}"
                ) from error
        _owners.update({id(tensor): self for tensor in self._user_tensors})
        self.distribution = Distribution(self.action_codec)
        self.observation_normaliser = ObservationNormaliser(codec.num_features)
        self.value_normaliser = Normaliser(1)
        weights = sum(parameter.numel() for parameter in self.parameters())
        pixels = sum(part.entries for part in codec.images)
        self.multiply_adds_per_row = weights + _MULTIPLY_ADDS_PER_PIXEL * pixels  # roughly
        self.eval()  # acting and learning must see the same function, so there is no dropout
        for module in self.modules():
            if isinstance(module, nn.RNNBase):  # cuDNN differentiates these only in training mode
                module.train()
                module.dropout = 0.0

    def _switch_to_copies(self) -> None:
        attributes = {
            "encoder": (self.trunk, "encoder"),
            "actor": (self.actor, "module"),
            "critic": (self.critic, "module"),
        }
        copies = copy_modules({role: getattr(*attributes[role]) for role in self.user_modules})
        for role, module in copies.items():
            setattr(*attributes[role], module)
        while self._user_tensors:
            _owners.pop(id(self._user_tensors.pop()), None)

    def _build_networks(
        self, modules: dict[str, nn.Module], options: Mapping[str, Any], initialise: bool
    ) -> None:
        codec = self.observation_codec

        def blank_inputs() -> Inputs:  # for finding the layers' sizes
            return self.inputs(torch.zeros(2, codec.size, dtype=torch.float32), (0.0, 1.0, 1.0))

        memory, memory_size = options["memory"], options["memory_size"]
        self.trunk = Trunk(codec, modules, memory, memory_size, blank_inputs())
        actor_input, critic_input = self.trunk(blank_inputs())
        network_inputs = {"actor": actor_input, "critic": critic_input}

        def build(role: str, hidden: Sequence[int], outputs: int, num_continuous: int) -> Network:
            if role not in modules:
                sizes = [network_inputs[role].shape[1], *hidden, outputs]
                return MLP(sizes, self.activation, num_continuous, initialise)
            network = UserNetwork(modules[role], role, outputs, num_continuous)
            network(network_inputs[role])  # checks its output, and sizes any lazy layer
            return network

        outputs, logits = self.action_codec.num_outputs, self.action_codec.num_logits
        self.actor = build("actor", self.hidden_sizes, outputs, outputs - logits)
        self.critic = build("critic", options.get("critic_hidden_sizes", self.hidden_sizes), 1, 0)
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
            [weight for weight in self.parameters() if weight in group and weight.requires_grad]
            for group in (actor - shared, critic - shared, shared)
        ]

    def acting_tensors(self) -> list[Tensor]:
        """The parameters and buffers that actions depend on, apart from the normaliser's."""
        modules = nn.ModuleList([self.trunk, self.actor])
        return [tensor.data for tensor in (*modules.parameters(), *modules.buffers())]

    def inputs(self, rows: Tensor, mean_scale_limit: Iterable[Tensor | float]) -> Inputs:
        """Split and normalise observation rows. `mean_scale_limit` must be on their device."""
        codec = self.observation_codec
        features = rows if codec.num_features == codec.size else rows[:, : codec.num_features]
        return Inputs(
            formulas.normalised(features, *mean_scale_limit),
            {part.leaf.name: part.cells(rows, torch.uint8) for part in codec.images},
            rows[:, codec.mask] if codec.mask_size else None,
            rows[:, codec.state] if codec.state_size else None,
        )

    def sample_actions(self, inputs: Inputs, noise: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Sample raw actions. Returns them, their log-probabilities and the memory's next state."""
        features, state = self.trunk.for_actor(inputs)
        outputs = self.actor.forward(features)
        return *self.distribution.sample(outputs, self.actor.log_std, inputs.mask, noise), state

    def most_likely_actions(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """The raw actions at the distribution's mode, and the memory's next state."""
        features, state = self.trunk.for_actor(inputs)
        return self.distribution.mode(self.actor.forward(features), inputs.mask), state

    def evaluate_actions(
        self, inputs: Inputs, actions: Tensor | None, steps: int = 1, critic: bool = True
    ) -> ActionEvaluation:
        """Run the actor if there are `actions` to evaluate, and the critic if `critic`.

        `steps` is the length of the sequences in the batch, as in `Memory.forward`.
        """
        actor_input, critic_input = self.trunk.forward(inputs, steps, actions is not None, critic)
        log_probs = entropies = None
        if actions is not None:
            log_probs, entropies = self.distribution.log_prob_and_entropy(
                self.actor.forward(actor_input), self.actor.log_std, inputs.mask, actions
            )
        values = self.critic.forward(critic_input)[:, 0] if critic else None
        return ActionEvaluation(log_probs, entropies, values, actor_input)


def _instantiate(arguments: Mapping[str, UserModule]) -> dict[str, nn.Module]:
    """The user's modules by role, with each function replaced by the module that it makes."""
    modules = {}
    for role, argument in arguments.items():
        if argument is None:
            continue
        is_function = callable(argument) and not isinstance(argument, nn.Module)
        module = argument() if is_function else argument
        if not isinstance(module, nn.Module):
            raise InputError(
                f"{role} must be a torch.nn.Module, or a function that makes one; got {module!r}"
            )
        modules[role] = module
    return modules


def _release_from_owners(modules: dict[str, nn.Module]) -> list[Tensor]:
    """Get a user's modules ready for a new model, and return their tensors.

    They are trained in place, so a model that has them now goes on with copies.
    """
    together = nn.ModuleList(modules.values())
    tensors = [*together.parameters(), *together.buffers()]
    for tensor in tensors:
        if (owner := _owners.get(id(tensor))) is not None:
            owner._switch_to_copies()
    together.cpu().eval()
    return tensors


def copy_modules(modules: Mapping[str, UserModule]) -> dict[str, UserModule]:
    """Copy a user's modules together, so that tied weights stay tied. Functions are not copied."""
    instances = {role: module for role, module in modules.items() if isinstance(module, nn.Module)}
    # Torch cannot copy a tensor that was computed from weights, such as weight_norm leaves behind.
    memo = {
        id(value): value.detach().clone()
        for module in nn.ModuleList(instances.values()).modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        return {**modules, **deepcopy(instances, memo)}
    except Exception as error:
        raise InputError(
            f"your {' or '.join(instances)} cannot be copied for a second policy ({error}). Pass a "
            "function that makes it."
        ) from error


def min_weights(
    codec: ObservationCodec, outputs: int, options: Mapping[str, Any], roles: Collection[str]
) -> int:
    """A lower bound on a model's number of weights, for checking its size before it is built.

    `outputs` is the actor's number of outputs, and `roles` are those that a user's modules fill.
    """
    has_memory = options["memory"] != "none"
    actor_inputs = 1 if "encoder" in roles else codec.actor.stop
    shares_features = "encoder" in roles or has_memory
    critic_inputs = 1 if shares_features else codec.critic.stop - codec.critic.start
    weights = codec.num_features  # the normaliser's
    if has_memory:
        weights += 3 * options["memory_size"] * (options["memory_size"] + actor_inputs)
        actor_inputs = options["memory_size"]
    critic_hidden = options.get("critic_hidden_sizes")
    if critic_hidden is None:
        critic_hidden = options["hidden_sizes"]
    layer_sizes = {
        "actor": [actor_inputs, *options["hidden_sizes"], outputs],
        "critic": [critic_inputs, *critic_hidden, 1],
    }
    for role in layer_sizes.keys() - roles:
        weights += sum(map(math.prod, itertools.pairwise(layer_sizes[role])))
    return weights + (0 if roles else sum(map(min_image_weights, codec.images)))
