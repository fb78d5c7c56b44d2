"""The distribution over rows of actions: a categorical for each choice, and then Gaussians."""

import numpy as np
import torch
from torch import Tensor, nn

from vecpg import formulas
from vecpg.envs.actions import ActionCodec


class Distribution(nn.Module):
    """Takes the actor's `outputs`. A `mask` is [B, logits], and positive where allowed."""

    padding: Tensor

    def __init__(self, codec: ActionCodec) -> None:
        super().__init__()
        self._logits, self._choices = codec.logits, len(codec.groups)
        self._widest = int(codec.groups.max(initial=1))
        self._is_ragged = self._choices * self._widest != self._logits
        # Choices of unequal size are padded with a last logit that is never chosen.
        options, starts = np.arange(self._widest), codec.groups.cumsum() - codec.groups
        columns = np.where(options < codec.groups[:, None], starts[:, None] + options, self._logits)
        self.register_buffer("padding", torch.tensor(columns), persistent=False)

    def sample(
        self, outputs: Tensor, log_std: Tensor | None, mask: Tensor | None, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Actions and their log-probabilities, which are NaN where a mask allows nothing."""
        actions, log_probs = [], []
        if self._choices:
            logits = self._grouped(outputs, mask)
            table = logits.log_softmax(2)
            probs = table.exp()
            # The last possible option that starts at or below the noise: rounding picks no other.
            reached = (probs.cumsum(2) - probs <= noise[:, : self._choices, None]) & (probs > 0)
            chosen = reached.cumsum(2).argmax(2, keepdim=True)
            log_prob = table.gather(2, chosen)[..., 0]
            if mask is not None:
                log_prob = log_prob.masked_fill(logits.amax(2) <= formulas.MASKED, torch.nan)
            actions.append(chosen[..., 0].float())
            log_probs.append(log_prob)
        if log_std is not None:
            means = outputs[:, self._logits :]
            actions.append(means + log_std.exp() * noise[:, self._choices :])
            log_probs.append(_gaussian(means, log_std, actions[-1]))
        return _joined(actions), _joined(log_probs).sum(1)

    def score(
        self, outputs: Tensor, log_std: Tensor | None, mask: Tensor | None, actions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The actions' log-probabilities, and the entropies."""
        log_probs, entropies = [], []
        if self._choices:
            table = self._grouped(outputs, mask).log_softmax(2)
            log_probs.append(table.gather(2, actions[:, : self._choices, None].long())[..., 0])
            entropies.append(-(table.exp() * table).sum(2))
        if log_std is not None:
            means = outputs[:, self._logits :]
            log_probs.append(_gaussian(means, log_std, actions[:, self._choices :]))
            entropies.append(formulas.gaussian_entropy(log_std).expand_as(means))
        return _joined(log_probs).sum(1), _joined(entropies).sum(1)

    def most_likely(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        if not self._choices:
            return outputs
        chosen = self._grouped(outputs, mask).argmax(2).float()
        means = outputs[:, self._logits :]
        return torch.cat([chosen, means], 1) if means.shape[1] else chosen

    def _grouped(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """[B, choices, options]."""
        logits = outputs if outputs.shape[1] == self._logits else outputs[:, : self._logits]
        if mask is not None:
            logits = torch.where(mask > 0, logits, formulas.MASKED)
        if self._is_ragged:
            return nn.functional.pad(logits, (0, 1), value=formulas.MASKED)[:, self.padding]
        return logits.reshape(-1, self._choices, self._widest)


def _gaussian(means: Tensor, log_std: Tensor, actions: Tensor) -> Tensor:
    log_probs: Tensor = formulas.gaussian_log_prob((actions - means) / log_std.exp(), log_std)
    return log_probs


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
