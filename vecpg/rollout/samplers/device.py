"""The step loop for envs that live on a device. It reads from the device once per rollout."""

from collections.abc import Mapping
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vecpg.engines.torch.actor import TorchActor
from vecpg.engines.torch.placement import upload
from vecpg.envs.adapters import other_libraries
from vecpg.envs.adapters.autoreset import VectorAdapter
from vecpg.envs.checks import BadEnvOutput
from vecpg.envs.infos import FINAL_KEYS, InfoSums, info_entry, scalar_entries
from vecpg.envs.spaces import leaves, map_leaves
from vecpg.envs.tensors import TensorCodec
from vecpg.errors import (
    EnvError,
    InputError,
    diverged,
    missing_final_observation,
    no_action_allowed,
    not_finite,
    time_limit_exceeded,
)
from vecpg.policy.networks import torch_threads
from vecpg.rollout.buffer import FinalObservations, flat
from vecpg.rollout.device_buffer import DeviceBuffer
from vecpg.rollout.samplers.device_checks import DeviceCheck
from vecpg.rollout.samplers.host import SamplerOutput, warn_of_early_truncation


class DeviceSampler:
    """Where the host's loop branches on an episode's end, this one selects by flags."""

    def __init__(
        self, envs: VectorAdapter, actor: TorchActor, buffer: DeviceBuffer, whole_episodes: bool
    ) -> None:
        if envs.mode == "disabled":
            raise InputError("an env on a device must reset itself, in same-step or next-step mode")
        self._envs, self._buffer, self._whole_episodes = envs, buffer, whole_episodes
        self._observation_codec, self._draw = buffer.observation_codec, actor.drawing()
        self._codec = TensorCodec(self._observation_codec, buffer.action_codec).to(buffer.device)
        self._threads, self._finals = actor.threads(buffer.num_envs), None
        checks = [
            part.check for part in self._observation_codec.parts
        ] + self._observation_codec.unused
        self._checks = [DeviceCheck(check, buffer) for check in checks]

    def restart(self, seed: int | None) -> None:
        buffer, row = self._buffer, self._buffer.observations[-1]
        self._resetting, self._finished = buffer.zeros((2, buffer.num_envs), bool)
        self._running = buffer.zeros((2, buffer.num_envs), np.float64)  # return and length so far
        self._steps_left = self._running[0] + (self._observation_codec.time_limit or 0)
        row.zero_()
        self._follow_origin()
        self._observe(*self._envs.raw_reset(seed), row, ~self._finished)

    def draw_noise(self, rng: np.random.Generator) -> None:
        noise, choices = self._buffer.actions, len(self._buffer.action_codec.groups)
        seed, device = int(rng.integers(2**63)), self._buffer.device
        generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)
        noise[..., :choices].uniform_(generator=generator)
        noise[..., choices:].normal_(generator=generator)

    def fill(self) -> SamplerOutput:
        buffer = self._buffer
        self._lacking, self._overran, self._cut_short = buffer.zeros((3, buffer.num_envs), bool)
        self._sums: dict[str, Tensor] = {}
        self._follow_origin()
        with torch.no_grad(), torch_threads(self._threads):
            for step in range(buffer.num_steps):
                self._step(step)
            faults = self._faults()
            searched = ~self._finished, self._cut_short, *(flags for flags, _ in faults)
            firsts = [flags.byte().argmax().where(flags.any(), -1)[None] for flags in searched]
            numbers = torch.cat([self._episodes(), *firsts, *self._sums.values()]).tolist()
        return self._harvest(numbers, [error for _, error in faults])

    def _follow_origin(self) -> None:
        if self._observation_codec.has_high_precision:
            upload(torch.from_numpy(self._buffer.origin), self._codec.origin)

    def _step(self, step: int) -> None:
        buffer, observation_codec = self._buffer, self._observation_codec
        samples, log_probs, state = self._draw(buffer.observations[step], buffer.actions[step])
        buffer.actions[step], buffer.log_probs[step] = samples, log_probs
        seen, rewards, *flags, infos = self._envs.raw_step(self._codec.decode(samples))
        terminated, truncated = self._flags(flags[0], flags[1], infos)
        valid, ended = ~(self._resetting | self._finished), terminated | truncated
        buffer.valid[step], buffer.rewards[step] = valid, self._column(rewards).where(valid, 0)
        buffer.terminated[step], buffer.truncated[step] = terminated & valid, truncated & valid
        if observation_codec.time_limit:
            self._cut_short |= (truncated > terminated) & valid & (self._steps_left > 1)
            self._steps_left = (self._steps_left - valid.double()).masked_fill(
                ended, observation_codec.time_limit
            )
            self._overran |= self._steps_left == 0

        row = buffer.observations[step + 1]
        self._observe(seen, infos, row, ~terminated if self._envs.mode == "next-step" else None)
        if self._envs.mode == "next-step":
            # The filler row holds the final observation, with its own episode's state.
            fresh, self._resetting = self._resetting, ended
            row[:, observation_codec.mask].masked_fill_(ended[:, None], 1)
        else:
            fresh = ended
            self._keep_finals(step, info_entry(infos, *FINAL_KEYS), state)
        if state is not None:
            row[:, observation_codec.state] = state.masked_fill(fresh[:, None], 0)
        if self._envs.mode == "next-step":  # a terminal observation may be NaN
            row[:, : observation_codec.features].masked_fill_(terminated[:, None], 0)
        if self._whole_episodes:
            self._finished = self._finished | ended
        self._add_figures(info_entry(infos, "final_info") or infos, ended & valid)

    def _column(self, numbers: Any) -> Tensor:
        return torch.as_tensor(numbers, device=self._buffer.device).reshape(self._buffer.num_envs)

    def _flags(self, terminated: Any, truncated: Any, infos: Any) -> tuple[Tensor, Tensor]:
        terminated = self._column(terminated).bool()
        truncated = terminated & False if truncated is None else self._column(truncated).bool()
        flags = terminated, truncated
        for marks in other_libraries.timeout_marks(infos, self._envs.timeout_keys):
            flags = other_libraries.with_marks(*flags, self._column(marks).bool())
        return flags

    def _observe(self, seen: Any, infos: Any, row: Tensor, counted: Tensor | None) -> None:
        observation_codec = self._observation_codec
        self._write(seen, row, counted)
        if observation_codec.time_limit:
            row[:, observation_codec.time.start] = self._steps_left / observation_codec.time_limit
        if observation_codec.mask_size:
            masks, space = self._envs.raw_masks(seen, infos), self._buffer.action_codec.space
            if isinstance(masks, Mapping):
                masks = [leaf.pick(masks) for leaf in leaves(space) if leaf.path[0] in masks]
            try:
                parts = masks if isinstance(masks, list | tuple) else [masks]
                flags = [torch.as_tensor(own, device=row.device).flatten(1) for own in parts]
                row[:, observation_codec.mask] = (
                    torch.cat(flags, 1).view(len(row), observation_codec.mask_size) != 0
                )
            except (RuntimeError, TypeError, IndexError) as error:
                raise EnvError(f"the env's masks do not fit {space}: {error}") from error

    def _write(self, seen: Any, rows: Tensor, counted: Tensor | None) -> None:
        """Only the rows that are `counted` need to hold members of the space; None is for all."""
        try:
            for check in self._checks:
                check.look_at(seen, counted)
        except BadEnvOutput as misfit:
            raise misfit.in_batch_from(0) from None
        self._codec.write(seen, rows)

    def _keep_finals(self, step: int, given: Any, state: Tensor | None) -> None:
        buffer = self._buffer
        if given is None:
            self._lacking |= buffer.truncated[step] > buffer.terminated[step]
            return None
        if self._finals is None:
            self._finals = buffer.zeros(buffer.observations[1:].shape, np.float32)
        if isinstance(given, np.ndarray | list):  # gymnasium's form: each env's own, or None
            some = next((own for own in given if own is not None), None)
            if some is None:
                return self._keep_finals(step, None, state)
            trees = (some if own is None else own for own in given)
            given = map_leaves(self._observation_codec.space, lambda *own: torch.stack(own), *trees)
        self._write(given, self._finals[step], buffer.truncated[step] > buffer.terminated[step])
        if state is not None:
            self._finals[step, :, self._observation_codec.state] = state
        return None

    def _add_figures(self, infos: Any, ended: Tensor) -> None:
        for name, value, is_given in scalar_entries(infos) if isinstance(infos, Mapping) else ():
            if isinstance(value, Real):  # filled there, as an upload would wait for the device
                value = torch.full((), float(value), device=ended.device)
            elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                value = torch.tensor(value)
            if isinstance(value, Tensor) and value.shape in ((), ended.shape):
                value = value.to(ended.device)
                counted = ended & value.isfinite()
                if is_given is not None:
                    counted = counted & self._column(is_given).bool()
                own = torch.stack([value.double().where(counted, 0).sum(), counted.sum()])
                self._sums[name] = own + self._sums.get(name, 0)

    def _episodes(self) -> Tensor:
        """What `EpisodeStatistics` adds up. Steps after an env's last ending stay running."""
        buffer = self._buffer
        ended = buffer.terminated | buffer.truncated
        is_running = ended.flip(0).cumsum(0).flip(0) == 0
        gains = torch.stack([buffer.rewards, buffer.valid.float()])
        tails = (gains * is_running).sum(1, dtype=torch.float64)
        sums = self._running + gains.sum(1, dtype=torch.float64)
        self._running = tails.where(ended.any(0), sums)
        counts = torch.stack(
            [buffer.valid, buffer.terminated, buffer.truncated > buffer.terminated]
        )
        return torch.cat([counts.sum((1, 2)), (sums - self._running).sum(1)])

    def _faults(self) -> list[tuple[Tensor, Any]]:
        """For each kind of fault, the envs at fault and the error. The last two concern finals."""
        buffer, observation_codec = self._buffer, self._observation_codec
        finals = buffer.observations[1:] if self._envs.mode == "next-step" else self._finals
        timed_out = buffer.truncated > buffer.terminated

        def bad(rows: Tensor, flags: Tensor) -> Tensor:
            return (~rows[..., : observation_codec.float_columns].isfinite().all(2) & flags).any(0)

        if finals is not None:
            buffer.finals = FinalObservations(None, flat(finals))
        undrawn = (buffer.log_probs.isnan() & buffer.valid).any(0)
        return [
            *(check.fault() for check in self._checks if check.has_checked_values),
            (
                bad(buffer.observations, torch.cat([buffer.valid, ~self._resetting[None]])),
                partial(not_finite, what="an observation"),
            ),
            (~buffer.rewards.isfinite().all(0), partial(not_finite, what="a reward")),
            (self._overran, partial(time_limit_exceeded, limit=observation_codec.time_limit or 0)),
            (
                undrawn,
                no_action_allowed
                if observation_codec.mask_size
                else lambda _: diverged("the actor's output"),
            ),
            (self._lacking, missing_final_observation),
            (
                self._lacking if finals is None else bad(finals, timed_out),
                partial(not_finite, what="a final observation"),
            ),
        ]

    def _harvest(self, numbers: list[float], errors: list[Any]) -> SamplerOutput:
        totals, (unfinished, cut_short), firsts, sums = np.split(numbers, [5, 7, 7 + len(errors)])
        if cut_short >= 0:
            warn_of_early_truncation(self._observation_codec.time_limit or 0)
        found = [
            error(int(env)) if env >= 0 else None for error, env in zip(errors, firsts, strict=True)
        ]
        self._buffer.fault = found[-2] or found[-1]
        if self._buffer.fault and self._envs.mode == "next-step":
            raise self._buffer.fault  # it is also a row of the rollout, where NaN would spread
        for error in filter(None, found[:-2]):
            raise error
        info_sums = InfoSums()
        for name, (total, count) in zip(self._sums, sums.reshape(-1, 2).tolist(), strict=True):
            info_sums.add(name, total, count)
        return SamplerOutput(None, info_sums, totals, int(unfinished) if unfinished >= 0 else None)
