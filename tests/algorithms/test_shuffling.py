"""The order of rows in minibatch plans, for arrays and for tensors."""

import numpy as np
import pytest
import torch

from vecpg.algorithms.minibatches import MinibatchPlanner


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_every_epoch_of_every_update_has_a_new_order(kind):
    planner, rows = MinibatchPlanner(seed=0), np.arange(0, 60, 2, dtype=np.int32)
    plans = [plan for _ in range(2) for plan in planner.plans(kind(rows), 3, 4, 0.1)]
    epochs = np.concatenate([np.asarray(plan.rows) for plan in plans]).reshape(6, len(rows))
    assert (np.sort(epochs) == rows).all()
    assert len(np.unique(epochs, axis=0)) == 6
