"""Adam for the torch engine, over one flat gradient that ranks can sum in a single message."""

from typing import Any

import torch
from torch import Tensor, nn

from vecpg.engines.interface import ADAM_BETAS, ADAM_EPSILON, AdamState

ACTOR, CRITIC, SHARED = range(3)


class Optimiser:
    """Each group of parameters has its own learning rate and its own limit on the gradient.

    `gradient` holds sums over samples, and in its last entry the number of those samples.
    """

    def __init__(
        self, groups: list[list[nn.Parameter]], device: torch.device, graphs: bool
    ) -> None:
        self._groups, self.has_shared_weights = groups, bool(groups[SHARED])
        sizes = [sum(own.numel() for own in group) for group in groups]
        self.gradient = torch.zeros(sum(sizes) + 1, dtype=torch.float32, device=device)
        self._slices = self.gradient[:-1].split(sizes)
        self._views = {
            parameter: view.view_as(parameter)
            for group, flat in zip(groups, self._slices, strict=True)
            for parameter, view in zip(group, flat.split([p.numel() for p in group]), strict=True)
        }
        options = {"betas": ADAM_BETAS, "eps": ADAM_EPSILON, "fused": device.type != "meta"}
        is_recorded = graphs and device.type == "cuda"
        self._adams: dict[int, Any] = {
            # A graph would keep the first value of a rate that is a Python number.
            index: torch.optim.Adam(
                group,
                torch.zeros((), device=device) if is_recorded else 0.0,
                capturable=is_recorded,
                **options,  # type: ignore[arg-type]
            )
            for index, group in enumerate(groups)
            if group
        }

    def attach(self, rates: tuple[float, float]) -> None:
        """Have autograd add into the flat gradient. Shared weights go at the actor's rate."""
        for parameter, view in self._views.items():
            parameter.grad = view
        for index, adam in self._adams.items():
            (options,), rate = adam.param_groups, rates[index == CRITIC]
            options["lr"] = options["lr"].fill_(rate) if torch.is_tensor(options["lr"]) else rate

    def clear(self, groups: tuple[int, ...]) -> None:
        for index in groups:
            self._slices[index].zero_()

    def step(self, groups: tuple[int, ...], max_norm: float) -> None:
        share = 1 / self.gradient[-1].clamp(min=1)
        for index in (own for own in groups if own in self._adams):
            flat = self._slices[index]
            flat *= share * (max_norm / (flat.norm() * share + 1e-6)).clamp(max=1)
            self._adams[index].step()

    def moments(self) -> dict[nn.Parameter, AdamState]:
        return {
            parameter: AdamState(*(_array(own[key]) for key in ("exp_avg", "exp_avg_sq", "step")))
            for adam in self._adams.values()
            for parameter, own in adam.state.items()
        }

    def restore(self, moments: dict[nn.Parameter, AdamState]) -> None:
        for index, adam in self._adams.items():
            state = {
                place: {
                    key: torch.tensor(array, dtype=torch.float32)
                    for key, array in zip(("exp_avg", "exp_avg_sq", "step"), own, strict=True)
                }
                for place, parameter in enumerate(self._groups[index])
                if (own := moments.get(parameter))
            }
            adam.load_state_dict(adam.state_dict() | {"state": state})


def _array(tensor: Tensor) -> Any:
    return tensor.numpy(force=True).copy()
