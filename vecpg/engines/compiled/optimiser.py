"""Training one compiled network, on one thread or several."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np
from torch import Tensor

from vecpg.engines.compiled import training
from vecpg.engines.compiled.layers import BLOCK
from vecpg.engines.compiled.network import Network, aligned_zeros, parameter_views, with_new_scratch
from vecpg.engines.compiled.parameters import FlatParameters
from vecpg.engines.compiled.training import Adam, Workspace
from vecpg.engines.interface import TOTALS, Batch, MinibatchPlan, Objective
from vecpg.kernels.jit import Floats, Floats2D, RowIndices, unchecked, unshared_zeros
from vecpg.kernels.threads import Job, run_together
from vecpg.policy.networks import MLP
from vecpg.system.splitting import split_evenly, threads_for

_compute_outputs = unchecked(training.compute_outputs)
compute_gradient = unchecked(training.compute_gradient)
_adam_step = unchecked(training.adam_step)
_run_plan = unchecked(training.run_plan)


class NetworkOptimiser:
    """Trains one network with Adam. Up to `cores` threads share each large minibatch."""

    def __init__(self, module: MLP, network: Network, cores: int) -> None:
        self.size = size = len(network.weights)
        self._network = network
        self._num_outputs = module.sizes[-1]
        self.cores = cores
        self.main = self._new_workspace()  # the other threads' results are added to this one's
        self._workspaces = [self.main]
        self.parameters = FlatParameters(module, network, self.main.gradient)
        self.adam = Adam(aligned_zeros(size), aligned_zeros(size), unshared_zeros(1, np.int64))

    def moment_views(self) -> Iterator[tuple[Tensor, Floats, Floats]]:
        """Each parameter, with views of its two moments."""
        exp_avgs = parameter_views(self._network, self.adam.exp_avg)
        exp_avg_sqs = parameter_views(self._network, self.adam.exp_avg_sq)
        return zip(self.parameters.tensors, exp_avgs, exp_avg_sqs, strict=True)

    def _split(self, rows: RowIndices, threads: int) -> list[tuple[Workspace, RowIndices]]:
        """A workspace and an even chunk of the rows for each thread."""
        while len(self._workspaces) < threads:
            self._workspaces.append(self._new_workspace())
        chunks = split_evenly(len(rows), threads)
        return [(self._workspaces[thread], rows[chunk]) for thread, chunk in enumerate(chunks)]

    def outputs(self, observations: Floats2D, rows: RowIndices, cores: int) -> Floats2D:
        """The network's outputs for these rows, as [outputs, rows]."""
        jobs: list[Job] = []
        pieces = []
        for workspace, chunk in self._split(rows, threads_for(len(rows) * self.size, cores)):
            pieces.append(piece := np.empty((self._num_outputs, len(chunk)), np.float32))
            jobs.append(partial(_compute_outputs, workspace.network, observations, chunk, piece))
        run_together(jobs)
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, 1)

    def job(self, batch: Batch, objective: Objective, plan: MinibatchPlan) -> Job:
        """A job that runs the whole plan."""
        if self._threads_for(int(plan.bounds[1] - plan.bounds[0])) > 1:
            return partial(self._run_plan_on_threads, batch, objective, plan)
        trainable = self.parameters.trainable
        return partial(_run_plan, self.main, self.adam, trainable, batch, objective, plan)

    def sum_gradients(self, batch: Batch, objective: Objective, rows: RowIndices) -> None:
        """Leave the sum of the rows' gradients in `main.gradient`."""
        threads = self._threads_for(len(rows))
        if threads == 1:
            compute_gradient(self.main, batch, objective, rows, 1.0)
            return
        jobs = [
            partial(compute_gradient, workspace, batch, objective, chunk, 1.0)
            for workspace, chunk in self._split(rows, threads)
        ]
        run_together(jobs)
        gradient, totals = self.main.gradient, self.main.totals
        for workspace in self._workspaces[1:threads]:
            gradient += workspace.gradient
            totals += workspace.totals
            workspace.totals.fill(0)

    def step(self, samples: float, learning_rate: float, max_norm: float) -> None:
        """Take one Adam step, given the sum of that many samples' gradients in `main.gradient`."""
        gradient, trainable = self.main.gradient, self.parameters.trainable
        gradient /= max(samples, 1)
        _adam_step(self._network.weights, gradient, self.adam, trainable, learning_rate, max_norm)

    def _run_plan_on_threads(self, batch: Batch, objective: Objective, plan: MinibatchPlan) -> None:
        for start, stop in pairwise(plan.bounds.tolist()):
            self.sum_gradients(batch, objective, plan.rows[start:stop])
            self.step(stop - start, plan.learning_rate, objective.max_grad_norm)

    def _threads_for(self, minibatch_size: int) -> int:
        # Each thread adds a pass over the weights to each step, so one block is never split.
        return threads_for((minibatch_size - BLOCK) * self.size, self.cores)

    def _new_workspace(self) -> Workspace:
        return Workspace(
            with_new_scratch(self._network),
            transposes=aligned_zeros(self._network.layers.transposed_size.sum()),
            gradient=aligned_zeros(self.size),
            totals=unshared_zeros(TOTALS, np.float64),
            trace=np.zeros((2, 0, 0), np.float32),
        )
