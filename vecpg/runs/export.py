"""`vecpg export`: `policy.act` as one ONNX graph, from raw observations to env actions."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vecpg import formulas
from vecpg.envs.spaces import Leaf
from vecpg.envs.tensors import TensorCodec, torch_dtype
from vecpg.errors import InputError, require_extra
from vecpg.policy.policy import Policy
from vecpg.policy.trunk import Inputs
from vecpg.system.files import replacing, writing

Signature = dict[str, tuple[np.dtype, tuple[int, ...]]]  # by name: the dtype, and one row's shape


class Exported(NamedTuple):
    """Printing it lists the graph's inputs and outputs."""

    path: Path
    inputs: Signature
    outputs: Signature

    def __str__(self) -> str:
        lines = [
            f"{role:7}{name}: {dtype} [{', '.join(['batch', *map(str, shape)])}]"
            for role, signature in (("input", self.inputs), ("output", self.outputs))
            for name, (dtype, shape) in signature.items()
        ]
        return "\n".join([*lines, f"Saved to {self.path}"])


def export(policy: Policy, path: str | PathLike[str]) -> Exported:
    """Write the actor with all that `act` does around it. The batch can have any size."""
    require_extra("export", "export", "onnx", "onnxscript")
    path = Path(path, "policy.onnx") if Path(path).is_dir() else Path(path)
    if path.suffix.lower() != ".onnx":
        raise InputError(f"the output must be a folder, or end in .onnx; got {path}")
    graph = _Graph(deepcopy(policy).cpu()).eval()
    examples = tuple(
        torch.ones(2, *shape, dtype=torch_dtype(dtype)) for dtype, shape in graph.inputs.values()
    )
    batch = torch.export.Dim("batch")
    try:
        with _quietly():
            program = torch.onnx.export(
                graph,
                (examples,),
                input_names=list(graph.inputs),
                output_names=list(graph.outputs),
                dynamic_shapes=(tuple({0: batch} for _ in examples),),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(f"torch cannot export this policy: {error.__cause__ or error}") from error
    assert program
    model = program.model_proto
    for node in model.graph.node:  # Python tracebacks, with the paths of the exporting machine
        del node.metadata_props[:]
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(model.SerializeToString())
    return Exported(path, graph.inputs, graph.outputs)


class _Graph(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, observation_codec = policy, policy.observation_codec
        self.codec = TensorCodec(observation_codec, policy.action_codec)
        self.codec.origin.copy_(policy.observation_normaliser.origin)
        self.inputs = _signature(
            "observation", [part.leaf for part in observation_codec.actor_parts]
        )
        self.outputs = _signature("action", [leaf for leaf, _ in policy.action_codec.parts])
        if observation_codec.time_limit:
            self.inputs["steps_left"] = np.dtype(np.int64), ()
        if observation_codec.mask_size:
            self.inputs["mask"] = np.dtype(bool), (observation_codec.mask_size,)
        if observation_codec.state_size:
            state = np.dtype(np.float32), (observation_codec.state_size,)
            self.inputs["state"] = self.outputs["next_state"] = state

    def forward(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        policy, observation_codec = self.policy, self.policy.observation_codec
        given = dict(zip(self.inputs, tensors, strict=True))
        cells = {
            part: self.codec.cells(part, batch)
            for part, batch in zip(observation_codec.actor_parts, tensors, strict=False)
        }
        images = {
            part.leaf.name: cells.pop(part) for part in observation_codec.images if part.for_actor
        }
        # The actor's columns come first in a row, so it needs none of the critic's.
        columns = [cells[part] for part in sorted(cells, key=lambda own: own.columns.start)]
        if limit := observation_codec.time_limit:
            columns.append(given["steps_left"].float().clamp(max=limit)[:, None] / limit)
        features = tensors[0].new_zeros(tensors[0].shape[0], 0, dtype=torch.float32)
        if columns:
            numbers = policy.observation_normaliser.mean_scale_limit[:, observation_codec.actor]
            features = formulas.normalised(torch.cat(columns, 1), *numbers)
        mask = given["mask"].float() if observation_codec.mask_size else None
        samples, state = policy.most_likely(Inputs(features, images, mask, given.get("state")))
        actions = self.codec.decode(samples)
        picked = [leaf.pick(actions) for leaf, _ in policy.action_codec.parts]
        return (*picked, state) if state is not None else tuple(picked)


def _signature(stem: str, leaves: list[Leaf]) -> Signature:
    return {
        f"{stem}.{leaf.name}" if leaf.path else stem: (leaf.space.dtype, leaf.space.shape)
        for leaf in leaves
    }


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, and of optional packages."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
