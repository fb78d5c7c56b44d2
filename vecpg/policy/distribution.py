"""The action distribution: a categorical for each discrete choice, then a diagonal Gaussian."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vecpg import formulas
from vecpg.envs.actions import ActionCodec


class ActorOutputs(NamedTuple):
    """The distributions of a batch of observations. A part that the actions lack is None."""

    log_probs: Tensor | None  # [choices, options, B]
    means: Tensor  # [dimensions, B]
    log_std: Tensor | None  # [dimensions, 1]

    def kl_to(self, other: ActorOutputs) -> Tensor:
        """KL(self ‖ other) for each observation, exactly."""
        terms = []
        if self.log_probs is not None and other.log_probs is not None:
            log_ratio = self.log_probs - other.log_probs
            terms.append((self.log_probs.exp() * log_ratio).flatten(0, 1))
        if self.log_std is not None and other.log_std is not None:
            shift = (self.means - other.means) / other.log_std.exp()
            log_ratio = self.log_std - other.log_std
            terms.append(formulas.gaussian_kl(shift, log_ratio, log_ratio.exp()))
        return torch.cat(terms).sum(0)

    def log_prob_change(self, other: ActorOutputs) -> Tensor:
        """The squared change in log-probability: a mean over options, and a sum over choices."""
        if self.log_probs is None or other.log_probs is None:
            return self.means.new_zeros(self.means.shape[1])
        is_allowed = self.log_probs > formulas.MASKED / 2
        return (self.log_probs - other.log_probs).where(is_allowed, 0.0).square().mean(1).sum(0)


class Distribution(nn.Module):
    """Samples and evaluates actions, given the actor's outputs.

    `outputs` is [B, logits + means]. `log_std` is None without continuous actions. A `mask` is
    [B, logits], and positive where an option is allowed. An action is a row with the index of each
    choice, and then the continuous values.
    """

    padded_columns: Tensor

    def __init__(self, codec: ActionCodec) -> None:
        super().__init__()
        sizes = codec.choice_sizes
        self._num_logits, self._num_choices = codec.num_logits, len(sizes)
        self._max_options = int(sizes.max(initial=1))
        self._is_ragged = self._num_choices * self._max_options != self._num_logits
        # Choices with fewer options are padded with an extra logit, which is always masked.
        options, starts = np.arange(self._max_options), sizes.cumsum() - sizes
        columns = np.where(options < sizes[:, None], starts[:, None] + options, self._num_logits)
        self.register_buffer("padded_columns", torch.tensor(columns), persistent=False)

    def sample(
        self, outputs: Tensor, log_std: Tensor | None, mask: Tensor | None, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Turn `ActionCodec.draw_noise`'s noise into actions and their log-probabilities.

        A log-probability is NaN where the mask allows nothing.
        """
        actions, log_probs = [], []
        if self._num_choices:
            logits = self._logits_by_choice(outputs, mask)
            option_log_probs = logits.log_softmax(2)
            probs = option_log_probs.exp()
            # Inverse CDF: take the last possible option whose interval starts at or below the
            # noise, so that rounding can never pick a masked one.
            reached = (probs.cumsum(2) - probs <= noise[:, : self._num_choices, None]) & (probs > 0)
            chosen = reached.cumsum(2).argmax(2, keepdim=True)
            log_prob = option_log_probs.gather(2, chosen)[..., 0]
            if mask is not None:
                log_prob = log_prob.masked_fill(logits.amax(2) <= formulas.MASKED, torch.nan)
            actions.append(chosen[..., 0].float())
            log_probs.append(log_prob)
        if log_std is not None:
            means = outputs[:, self._num_logits :]
            actions.append(means + log_std.exp() * noise[:, self._num_choices :])
            log_probs.append(_gaussian_log_prob(means, log_std, actions[-1]))
        return _concatenate(actions), _concatenate(log_probs).sum(1)

    def log_prob_and_entropy(
        self, outputs: Tensor, log_std: Tensor | None, mask: Tensor | None, actions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The log-probability of each row's action, and the entropy of its distribution."""
        log_probs, entropies = [], []
        if self._num_choices:
            option_log_probs = self._logits_by_choice(outputs, mask).log_softmax(2)
            chosen = actions[:, : self._num_choices, None].long()
            log_probs.append(option_log_probs.gather(2, chosen)[..., 0])
            entropies.append(-(option_log_probs.exp() * option_log_probs).sum(2))
        if log_std is not None:
            means = outputs[:, self._num_logits :]
            log_probs.append(_gaussian_log_prob(means, log_std, actions[:, self._num_choices :]))
            entropies.append(formulas.gaussian_entropy(log_std).expand_as(means))
        return _concatenate(log_probs).sum(1), _concatenate(entropies).sum(1)

    def split_outputs(
        self, outputs: Tensor, log_std: Tensor | None, mask: Tensor | None
    ) -> ActorOutputs:
        """The batch comes last in the result, as torch is slow along a short last axis."""
        log_probs = None
        if self._num_choices:
            log_probs = self._logits_by_choice(outputs, mask).permute(1, 2, 0).log_softmax(1)
        log_std = None if log_std is None else log_std[:, None].clone()
        return ActorOutputs(log_probs, outputs[:, self._num_logits :].T, log_std)

    def mode(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """The most likely actions."""
        if not self._num_choices:
            return outputs
        chosen = self._logits_by_choice(outputs, mask).argmax(2).float()
        means = outputs[:, self._num_logits :]
        return torch.cat([chosen, means], 1) if means.shape[1] else chosen

    def _logits_by_choice(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """The masked logits as [B, choices, options]."""
        logits = outputs if outputs.shape[1] == self._num_logits else outputs[:, : self._num_logits]
        if mask is not None:
            logits = torch.where(mask > 0, logits, formulas.MASKED)
        if self._is_ragged:
            return nn.functional.pad(logits, (0, 1), value=formulas.MASKED)[:, self.padded_columns]
        return logits.reshape(-1, self._num_choices, self._max_options)


def _gaussian_log_prob(means: Tensor, log_std: Tensor, actions: Tensor) -> Tensor:
    return formulas.gaussian_log_prob((actions - means) / log_std.exp(), log_std)


def _concatenate(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
