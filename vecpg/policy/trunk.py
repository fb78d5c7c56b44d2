"""The layers before the actor and the critic: image encoders, a user's encoder, and memory."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from vecpg.envs.observations import ObservationCodec, ObservationPart
from vecpg.envs.spaces import leaves, unflatten
from vecpg.errors import InputError
from vecpg.policy.images import ImageEncoder, as_channels_first
from vecpg.policy.memory import Memory

# Features, or an observation nested as its space is.
type TensorTree = Tensor | dict[str, TensorTree] | tuple[TensorTree, ...] | None
# Within one forward pass, so that an image that both networks read is encoded once.
_ImageCache = dict[ObservationPart, Tensor]


class Inputs(NamedTuple):
    """A batch of observation rows, split into what the networks read."""

    features: Tensor  # normalised
    images: dict[str, Tensor]  # by the part's name, flat and in their stored dtype
    mask: Tensor | None
    state: Tensor | None


class Trunk(nn.Module):
    """Computes the actor's and the critic's input.

    With a user's encoder or with memory, the networks share features:

        actor's parts -> encoder -> memory -> shared features -> actor
                         shared features + critic's other parts -> critic

    Otherwise each network reads its parts directly: an MLP as one vector, in which images are
    encoded, and a user's module as an observation.
    """

    def __init__(
        self,
        codec: ObservationCodec,
        user_modules: Mapping[str, nn.Module],
        memory: str,
        memory_size: int,
        blank_inputs: Inputs,
    ) -> None:
        super().__init__()
        self._codec = codec
        self.encoder = user_modules.get("encoder")
        self._shares_features = self.encoder is not None or memory != "none"
        self._actor_takes_observation = "actor" in user_modules and not self._shares_features
        self._critic_takes_observation = "critic" in user_modules and not self._shares_features

        # The images that vecpg encodes. A user's module gets the pixels instead.
        self._actor_images: list[ObservationPart] = []
        self._critic_images: list[ObservationPart] = []
        for part in codec.images:
            if part.for_actor and self.encoder is None and not self._actor_takes_observation:
                self._actor_images.append(part)
            is_in_shared_features = self._shares_features and part.for_actor
            if part.for_critic and not (is_in_shared_features or self._critic_takes_observation):
                self._critic_images.append(part)
        encoded = self._actor_images + self._critic_images
        self._encoded_images = [part for part in codec.images if part in encoded]
        self.images = nn.ModuleList(map(ImageEncoder, self._encoded_images))

        self.memory = None
        if memory != "none":
            input_size = self._encode(blank_inputs, {}).shape[1]
            self.memory = Memory(memory, input_size, memory_size)

    def for_actor(self, inputs: Inputs) -> tuple[TensorTree, Tensor | None]:
        """The actor's input for one env step, and the memory's next state."""
        if self._actor_takes_observation:
            return self.observation(inputs, with_time=True), None
        features = self._encode(inputs, {})
        return (features, None) if self.memory is None else self.memory(features, inputs.state, 1)

    def forward(
        self, inputs: Inputs, steps: int = 1, actor: bool = True, critic: bool = True
    ) -> tuple[TensorTree, TensorTree]:
        """The actor's and the critic's input. One that is not asked for may be None.

        `steps` is the length of the sequences in the batch, as in `Memory.forward`.
        """
        codec = self._codec
        cache: _ImageCache = {}
        if self._shares_features:
            shared = self._encode(inputs, cache)
            if self.memory is not None:
                shared, _ = self.memory(shared, inputs.state, steps)
            if not critic:
                return shared, None
            columns = slice(codec.actor.stop, codec.num_features)
            critic_only = self._concatenate(inputs, columns, self._critic_images, cache)
            return shared, torch.cat([shared, critic_only], 1)

        actor_input: TensorTree = None
        if actor and self._actor_takes_observation:
            actor_input = self.observation(inputs, with_time=True)
        elif actor:
            actor_input = self._encode(inputs, cache)
        if not critic:
            return actor_input, None
        if self._critic_takes_observation:
            return actor_input, self.observation(inputs, for_actor=False, with_time=True)
        return actor_input, self._concatenate(inputs, codec.critic, self._critic_images, cache)

    def observation(
        self, inputs: Inputs, for_actor: bool = True, with_time: bool = False
    ) -> TensorTree:
        """One network's parts as a user's module gets them: float tensors, nested as the space."""
        codec = self._codec
        parts = {
            part.leaf.path: _part_as_tensor(part, inputs)
            for part in codec.parts
            if (part.for_actor if for_actor else part.for_critic)
        }
        values = (parts.get(leaf.path) for leaf in leaves(codec.space))
        tree = _drop_missing(unflatten(codec.space, values))
        if not (with_time and codec.time_limit):
            return tree
        time_left = inputs.features[:, codec.time]
        if isinstance(tree, dict):
            return tree | {"time_left": time_left}
        if isinstance(tree, tuple):
            return *tree, time_left
        if isinstance(tree, Tensor) and tree.dim() == 2:
            return torch.cat([tree, time_left], 1)
        return tree, time_left

    def _encode(self, inputs: Inputs, cache: _ImageCache) -> Tensor:
        """The actor's parts as [B, features], before any memory."""
        if self.encoder is None:
            return self._concatenate(inputs, self._codec.actor, self._actor_images, cache)
        features = self.encoder(self.observation(inputs))
        if not isinstance(features, Tensor) or features.dim() < 2:
            raise InputError("the encoder must return a tensor of shape [batch, features]")
        return torch.cat([features.flatten(1), inputs.features[:, self._codec.time]], 1)

    def _concatenate(
        self, inputs: Inputs, columns: slice, images: list[ObservationPart], cache: _ImageCache
    ) -> Tensor:
        """These columns of the features, followed by the encodings of these images."""
        is_every_column = columns.stop - columns.start == self._codec.num_features
        features = inputs.features if is_every_column else inputs.features[:, columns]
        if not images:
            return features
        for part in images:
            if part not in cache:
                encoder = self.images[self._encoded_images.index(part)]
                cache[part] = encoder(inputs.images[part.leaf.name])
        return torch.cat([features, *(cache[part] for part in images)], 1)


def _part_as_tensor(part: ObservationPart, inputs: Inputs) -> Tensor:
    """An image with its channels first, a box in its shape, or a discrete value as one-hot."""
    if part.image_axes:
        return as_channels_first(part, inputs.images[part.leaf.name])
    features = inputs.features[:, part.columns]
    if isinstance(part.space, Box):
        return features.reshape(-1, *(part.space.shape or (1,)))
    return features


def _drop_missing(tree: TensorTree) -> TensorTree:
    """Remove the keys of parts that are None. A tuple keeps its None, so that indices hold."""
    if isinstance(tree, dict):
        branches = {key: _drop_missing(branch) for key, branch in tree.items()}
        return {key: branch for key, branch in branches.items() if branch is not None} or None
    return tuple(map(_drop_missing, tree)) if isinstance(tree, tuple) else tree
