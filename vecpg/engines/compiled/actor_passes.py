"""The compiled engine's `ActorPasses`."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from vecpg.engines.compiled.layers import BLOCK, traced_outputs
from vecpg.engines.compiled.network import layers_of
from vecpg.engines.compiled.optimiser import NetworkOptimiser, compute_gradient
from vecpg.engines.interface import LOG_PROB_OBJECTIVE, TOTALS, Batch, LayerSignals, Objective
from vecpg.kernels.jit import RowIndices


@dataclass
class CompiledActorPasses:
    actor: NetworkOptimiser
    batch: Batch
    objective: Objective

    def sum_gradients(self, rows: RowIndices) -> None:
        self.actor.sum_gradients(self.batch, self.objective, rows)

    def layer_signals(self, rows: RowIndices) -> list[LayerSignals]:
        network = self.actor.main.network
        trace = np.empty((2, -(-len(rows) // BLOCK), len(network.scratch)), np.float32)
        workspace = self.actor.main._replace(trace=trace, totals=np.zeros(TOTALS))
        batch = self.batch._replace(advantages=np.ones_like(self.batch.advantages))
        compute_gradient(workspace, batch, LOG_PROB_OBJECTIVE, rows, -1.0)
        activations, grads = trace
        return [
            LayerSignals(
                torch.from_numpy(traced_outputs(below, activations)[: len(rows)]),
                torch.from_numpy(traced_outputs(layer, grads)[: len(rows)]),
            )
            for below, layer in pairwise(layers_of(network))
        ]

    def outputs(self, rows: RowIndices) -> Tensor:
        outputs = self.actor.outputs(self.batch.observations, rows, self.actor.cores)
        return torch.from_numpy(outputs.T)
