"""The losses that an update reports. The loss that is differentiated is in `vecpg.formulas`."""

import math
from typing import NamedTuple

from vecpg.algorithms.backend import Variances
from vecpg.config.options import Config
from vecpg.engines.interface import (
    CLIPPED,
    ENTROPY,
    EXTRA_LOSS,
    KL,
    KL_SAMPLES,
    POLICY_LOSS,
    VALUE_LOSS,
)
from vecpg.errors import diverged


class Losses(NamedTuple):
    """Means over one update's samples.

    `approx_kl` is the KL divergence from the policy before the update to the one after it.
    `value_loss` is in the critic's standardised units.
    """

    policy_loss: float
    approx_kl: float
    clipfrac: float
    entropy: float
    value_loss: float
    extra_loss: float | None
    explained_variance: float


def mean_losses(
    totals: list[float], variances: Variances, config: Config, has_extra_loss: bool
) -> Losses:
    """Name and average an engine's totals. Raises `DivergenceError` if one is not finite."""
    advantage_variance, target_variance, num_samples = map(float, variances)
    samples = config.update_epochs * max(num_samples, 1)
    losses = Losses(
        policy_loss=totals[POLICY_LOSS] / samples,
        approx_kl=totals[KL] / max(totals[KL_SAMPLES], 1),
        clipfrac=totals[CLIPPED] / samples,
        entropy=totals[ENTROPY] / samples,
        value_loss=totals[VALUE_LOSS] / (samples * config.critic_epochs),
        extra_loss=totals[EXTRA_LOSS] / samples if has_extra_loss else None,
        explained_variance=1 - advantage_variance / target_variance if target_variance else 0.0,
    )
    if not math.isfinite(sum(totals) + advantage_variance):
        # The first two would spoil all the others, so they are blamed first.
        suspects = [("advantages", advantage_variance), ("extra_loss", totals[EXTRA_LOSS])]
        suspects += losses._asdict().items()
        culprit = next(name for name, value in suspects if not math.isfinite(value))
        raise diverged(f"the {culprit}")
    return losses
