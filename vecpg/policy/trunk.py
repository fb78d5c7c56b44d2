"""What comes before the actor and the critic, and is shared by them: encoders and memory."""

from typing import Any, NamedTuple

import torch
from gymnasium.spaces import Box, Dict, Tuple
from torch import Tensor, nn

from vecpg import formulas
from vecpg.envs.observations import ObservationCodec, ObservationPart
from vecpg.envs.spaces import leaves, unflatten
from vecpg.errors import InputError
from vecpg.policy.images import ImageEncoder, as_channels_first
from vecpg.policy.memory import Memory


class Inputs(NamedTuple):
    """A batch of rows, taken apart."""

    features: Tensor  # normalised
    images: dict[str, Tensor]  # by the part's name, flat and as they are stored
    mask: Tensor | None
    state: Tensor | None

    @classmethod
    def of(cls, codec: ObservationCodec, rows: Tensor, numbers: Any) -> "Inputs":
        features = rows if codec.features == codec.size else rows[:, : codec.features]
        return cls(
            formulas.normalised(features, *numbers),
            {part.leaf.name: part.cells(rows, torch.uint8) for part in codec.images},
            rows[:, codec.mask] if codec.mask_size else None,
            rows[:, codec.state] if codec.state_size else None,
        )


class Trunk(nn.Module):
    """The actor's parts go through the encoders and then the memory.

    The critic reads that too where there is memory or a user's encoder, and beside it its own
    parts. A user's actor or critic with neither of those before it is given the observation.
    """

    def __init__(
        self,
        codec: ObservationCodec,
        encoder: nn.Module | None,
        memory: str,
        memory_size: int,
        own: tuple[bool, bool],
    ) -> None:
        super().__init__()
        self._codec, self.encoder = codec, encoder
        self._is_serial = encoder is not None or memory != "none"
        self._raw_actor, self._raw_critic = (flag and not self._is_serial for flag in own)
        self._actor_images = [
            part
            for part in codec.images
            if part.for_actor and encoder is None and not self._raw_actor
        ]
        self._critic_images = [
            part
            for part in codec.images
            if part.for_critic and not (self._raw_critic or (self._is_serial and part.for_actor))
        ]
        self._seen = [p for p in codec.images if p in self._actor_images + self._critic_images]
        self.images = nn.ModuleList(map(ImageEncoder, self._seen))
        self.memory = None
        if memory != "none":
            size = self._encoded(self.blank_inputs(), {}).shape[1]
            self.memory = Memory(memory, size, memory_size)

    def blank_inputs(self) -> Inputs:
        rows = torch.zeros(2, self._codec.size, dtype=torch.float32)
        return Inputs.of(self._codec, rows, (0.0, 1.0, 1.0))

    def for_actor(self, inputs: Inputs) -> tuple[Any, Tensor | None]:
        """The actor's input, and the memory's next state."""
        return self._actor_side(inputs, 1, {})

    def forward(
        self, inputs: Inputs, steps: int = 1, actor: bool = True, critic: bool = True
    ) -> tuple[Any, Any]:
        """The inputs of those networks that are asked for. `steps` is as in `Memory`."""
        encoded: dict[ObservationPart, Tensor] = {}
        codec = self._codec
        shared = self._actor_side(inputs, steps, encoded)[0] if actor or self._is_serial else None
        if not critic:
            return shared, None
        if self._raw_critic:
            return shared, self.observation(inputs, for_actor=False, with_time=True)
        columns = slice(codec.actor.stop, codec.features) if self._is_serial else codec.critic
        own = self._joined(inputs, columns, self._critic_images, encoded)
        return shared, torch.cat(
            [shared, own], 1
        ) if shared is not None and self._is_serial else own

    def observation(self, inputs: Inputs, for_actor: bool = True, with_time: bool = False) -> Any:
        """One network's parts as a user's module gets them: float tensors in the space's shape."""
        codec = self._codec
        parts = {
            part.leaf.path: _shaped(part, inputs)
            for part in codec.parts
            if (part.for_actor if for_actor else part.for_critic)
        }
        tree = unflatten(codec.space, (parts.get(leaf.path) for leaf in leaves(codec.space)))
        tree = _without_gaps(tree)
        if not (with_time and codec.time_limit):
            return tree
        time_left = inputs.features[:, codec.time]
        if isinstance(codec.space, Dict):
            return tree | {"time_left": time_left}
        if isinstance(codec.space, Tuple):
            return *tree, time_left
        return torch.cat([tree, time_left], 1) if tree.dim() == 2 else (tree, time_left)

    def _actor_side(
        self, inputs: Inputs, steps: int, encoded: dict[ObservationPart, Tensor]
    ) -> tuple[Any, Tensor | None]:
        if self._raw_actor:
            return self.observation(inputs, with_time=True), None
        features = self._encoded(inputs, encoded)
        if self.memory is None:
            return features, None
        output, state = self.memory(features, inputs.state, steps)
        return output, state

    def _encoded(self, inputs: Inputs, encoded: dict[ObservationPart, Tensor]) -> Tensor:
        if self.encoder is None:
            return self._joined(inputs, self._codec.actor, self._actor_images, encoded)
        features = self.encoder(self.observation(inputs))
        if not isinstance(features, Tensor) or features.dim() < 2:
            raise InputError("the encoder must return a tensor of shape [batch, features]")
        return torch.cat([features.flatten(1), inputs.features[:, self._codec.time]], 1)

    def _joined(
        self,
        inputs: Inputs,
        columns: slice,
        images: list[ObservationPart],
        encoded: dict[ObservationPart, Tensor],
    ) -> Tensor:
        is_all = columns.stop - columns.start == self._codec.features
        features = inputs.features if is_all else inputs.features[:, columns]
        for part in images:
            if part not in encoded:
                encoded[part] = self.images[self._seen.index(part)](inputs.images[part.leaf.name])
        return torch.cat([features, *map(encoded.__getitem__, images)], 1) if images else features


def _shaped(part: ObservationPart, inputs: Inputs) -> Tensor:
    if part.image_axes:
        return as_channels_first(part, inputs.images[part.leaf.name])
    cells = inputs.features[:, part.columns]
    return cells.reshape(-1, *part.space.shape or (1,)) if isinstance(part.space, Box) else cells


def _without_gaps(tree: Any) -> Any:
    """Dicts lose the parts that are left out; tuples keep a None in their place."""
    if isinstance(tree, dict):
        kept = {key: _without_gaps(value) for key, value in tree.items()}
        return {key: value for key, value in kept.items() if value is not None} or None
    return tuple(map(_without_gaps, tree)) if isinstance(tree, tuple) else tree
