"""Adam for the torch engine, over one flat gradient that ranks can sum in a single message."""

import torch
from torch import Tensor, nn

from vecpg.engines.interface import ADAM_BETAS, ADAM_EPSILON, AdamState

ACTOR, CRITIC, SHARED = range(3)  # the groups of parameters

_STATE_KEYS = "exp_avg", "exp_avg_sq", "step"  # torch's names for the fields of an AdamState


class Optimiser:
    """One Adam for each group of parameters, whose gradient is clipped separately.

    `gradient` holds sums over samples, and in its last entry the number of those samples.
    """

    def __init__(
        self, groups: list[list[nn.Parameter]], device: torch.device, graphs: bool
    ) -> None:
        self._groups = groups
        self.has_shared_weights = bool(groups[SHARED])
        sizes = [sum(parameter.numel() for parameter in group) for group in groups]
        self.gradient = torch.zeros(sum(sizes) + 1, dtype=torch.float32, device=device)
        self._slices = self.gradient[:-1].split(sizes)
        self._views = {
            parameter: view.view_as(parameter)
            for group, flat in zip(groups, self._slices, strict=True)
            for parameter, view in zip(group, flat.split([p.numel() for p in group]), strict=True)
        }
        self._adams = {
            index: torch.optim.Adam(
                group,
                # A graph would keep the first value of a rate that is a Python number.
                lr=torch.zeros((), device=device) if graphs else 0.0,
                betas=ADAM_BETAS,
                eps=ADAM_EPSILON,
                capturable=graphs and device.type == "cuda",
                fused=device.type != "meta",
            )
            for index, group in enumerate(groups)
            if group
        }

    def attach(self, actor_rate: float, critic_rate: float) -> None:
        """Point each `grad` at `gradient`, and set the rates. Shared weights use the actor's."""
        for parameter, view in self._views.items():
            parameter.grad = view
        for index, adam in self._adams.items():
            (options,) = adam.param_groups
            rate = critic_rate if index == CRITIC else actor_rate
            options["lr"] = options["lr"].fill_(rate) if torch.is_tensor(options["lr"]) else rate

    def zero_grad(self, groups: tuple[int, ...]) -> None:
        for index in groups:
            self._slices[index].zero_()

    def step(self, groups: tuple[int, ...], max_norm: float) -> None:
        """Turn each group's sum into a mean, clip its norm, and take one step."""
        per_sample = 1 / self.gradient[-1].clamp(min=1)
        for index in groups:
            if index in self._adams:
                flat = self._slices[index]
                flat *= per_sample * (max_norm / (flat.norm() * per_sample + 1e-6)).clamp(max=1)
                self._adams[index].step()

    def moments(self) -> dict[Tensor, AdamState]:
        return {
            parameter: AdamState(*(state[key].numpy(force=True).copy() for key in _STATE_KEYS))
            for adam in self._adams.values()
            for parameter, state in adam.state.items()
        }

    def restore(self, moments: dict[Tensor, AdamState]) -> None:
        for index, adam in self._adams.items():
            state = {
                position: {
                    key: torch.tensor(array, dtype=torch.float32)
                    for key, array in zip(_STATE_KEYS, moments[parameter], strict=True)
                }
                for position, parameter in enumerate(self._groups[index])
                if parameter in moments
            }
            adam.load_state_dict(adam.state_dict() | {"state": state})
