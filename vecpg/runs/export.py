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
from vecpg.system.files import atomic_write, reporting_write_errors

Signature = dict[str, tuple[np.dtype, tuple[int, ...]]]  # by name: the dtype, and one row's shape


class Exported(NamedTuple):
    """The result of `export`. Printing it lists the graph's inputs and outputs."""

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
    """Write `policy.act` as an ONNX graph for batches of any size. Needs the `export` extra.

    The graph includes the normalisation of observations, and the scaling and clipping of actions.

    Args:
        policy: The policy to export.
        path: A file that ends in .onnx, or an existing folder to write policy.onnx in.

    Returns:
        The file's `path`, and the dtype and row shape of each of its `inputs` and `outputs`.
    """
    require_extra("export", "export", "onnx", "onnxscript")
    path = Path(path, "policy.onnx") if Path(path).is_dir() else Path(path)
    if path.suffix.lower() != ".onnx":
        raise InputError(f"the output must be a folder, or end in .onnx; got {path}")
    graph = _ActGraph(deepcopy(policy).cpu()).eval()
    examples = tuple(
        torch.ones(2, *shape, dtype=torch_dtype(dtype)) for dtype, shape in graph.inputs.values()
    )
    batch = torch.export.Dim("batch")
    try:
        with _without_warnings():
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
    with reporting_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(model.SerializeToString())
    return Exported(path, graph.inputs, graph.outputs)


class _ActGraph(nn.Module):
    """`policy.act` in tensor operations alone, from and to the tensors in its two signatures."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        codec = policy.observation_codec
        self.tensor_codec = TensorCodec(codec, policy.action_codec)
        self.tensor_codec.origin.copy_(policy.observation_normaliser.origin)
        self.inputs = _signature("observation", [part.leaf for part in codec.actor_parts])
        self.outputs = _signature("action", [leaf for leaf, _ in policy.action_codec.parts])
        if codec.time_limit:
            self.inputs["steps_left"] = np.dtype(np.int64), ()
        if codec.mask_size:
            self.inputs["mask"] = np.dtype(bool), (codec.mask_size,)
        if codec.state_size:
            state = np.dtype(np.float32), (codec.state_size,)
            self.inputs["state"] = self.outputs["next_state"] = state

    def forward(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        policy, codec = self.policy, self.policy.observation_codec
        by_name = dict(zip(self.inputs, tensors, strict=True))
        encoded = {
            part: self.tensor_codec.cells(part, batch)
            for part, batch in zip(codec.actor_parts, tensors, strict=False)
        }
        images = {part.leaf.name: encoded.pop(part) for part in codec.images if part.for_actor}
        # The actor's columns come first in a row, so it needs none of the critic's.
        columns = [encoded[part] for part in sorted(encoded, key=lambda part: part.columns.start)]
        if limit := codec.time_limit:
            columns.append(by_name["steps_left"].float().clamp(max=limit)[:, None] / limit)
        features = tensors[0].new_zeros(tensors[0].shape[0], 0, dtype=torch.float32)
        if columns:
            mean, scale, bound = policy.observation_normaliser.mean_scale_limit[:, codec.actor]
            features = formulas.normalised(torch.cat(columns, 1), mean, scale, bound)
        mask = by_name["mask"].float() if codec.mask_size else None
        inputs = Inputs(features, images, mask, by_name.get("state"))
        raw_actions, next_state = policy.most_likely_actions(inputs)
        actions = self.tensor_codec.decode(raw_actions)
        outputs = tuple(leaf.pick(actions) for leaf, _ in policy.action_codec.parts)
        return outputs if next_state is None else (*outputs, next_state)


def _signature(prefix: str, leaves: list[Leaf]) -> Signature:
    return {
        f"{prefix}.{leaf.name}" if leaf.path else prefix: (leaf.space.dtype, leaf.space.shape)
        for leaf in leaves
    }


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Silence the exporter, which warns about its internals and about optional packages."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
