"""The step loop for envs that live on a device. It reads from the device once per rollout."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vecpg.engines.torch.actor import TorchActor
from vecpg.engines.torch.placement import upload
from vecpg.envs.adapters import other_libraries
from vecpg.envs.adapters.autoreset import VectorAdapter
from vecpg.envs.checks import BadEnvOutput
from vecpg.envs.infos import FINAL_KEYS, Infos, InfoSums, info_entry
from vecpg.envs.spaces import map_leaves
from vecpg.envs.tensors import TensorCodec, to_host
from vecpg.errors import InputError, missing_final_observation, not_finite, time_limit_exceeded
from vecpg.policy.networks import torch_threads
from vecpg.rollout.buffer import FinalObservations, flat
from vecpg.rollout.device_buffer import DeviceBuffer
from vecpg.rollout.samplers.checks import (
    bad_action_error,
    restart_countdowns,
    warn_of_early_truncation,
)
from vecpg.rollout.samplers.device_checks import DeviceCheck
from vecpg.rollout.samplers.interface import Outcomes, SamplerOutput
from vecpg.rollout.samplers.readback import Readback


class _FirstErrors(NamedTuple):
    """Where each kind of error first occurred in a rollout, or -1."""

    # Envs:
    bad_values: list[np.ndarray]  # for each check of the observations
    truncated_early: np.ndarray
    past_time_limit: np.ndarray
    # Rows of the flattened rollout, where something is not finite:
    bad_action: np.ndarray
    bad_row: np.ndarray  # an observation or a reward
    bad_final: np.ndarray


class DeviceSampler:
    """Fills a `DeviceBuffer` without waiting for the device.

    Where the host's loop branches, this one selects by flags. Where the host's loop raises, this
    one raises the same error at the rollout's end.
    """

    def __init__(
        self, envs: VectorAdapter, actor: TorchActor, buffer: DeviceBuffer, whole_episodes: bool
    ) -> None:
        if envs.mode == "disabled":
            raise InputError("an env on a device must reset itself, in same-step or next-step mode")
        self._envs, self._buffer, self._whole_episodes = envs, buffer, whole_episodes
        self._is_next_step = envs.mode == "next-step"
        self._draw = actor.sampling_function()
        self._threads = actor.threads(buffer.num_envs)
        self._codec = codec = buffer.observation_codec
        self._tensor_codec = TensorCodec(codec, buffer.action_codec).to(buffer.device)
        checks = [part.check for part in codec.parts] + codec.unused
        self._checks = [DeviceCheck(check, buffer) for check in checks]
        self._readback = Readback(buffer.device)
        # [T, N, size]. In same-step mode it is allocated when the env first gives one.
        self._finals: Tensor | None = buffer.observations[1:] if self._is_next_step else None

    def restart(self, seed: int | None) -> None:
        buffer = self._buffer
        # Envs whose next step only resets them, and envs that have played their whole episode.
        self._resetting, self._finished = buffer.zeros((2, buffer.num_envs), bool)
        self._steps_left = buffer.zeros((buffer.num_envs,), float) + (self._codec.time_limit or 0)
        self._upload_origin()
        observations, infos = self._envs.raw_reset(seed)
        self._observe(observations, infos, buffer.observations[-1].zero_(), None)

    def fill(self) -> SamplerOutput:
        buffer, readback = self._buffer, self._readback
        self._truncated_early, self._past_time_limit = buffer.zeros((2, buffer.num_envs), bool)
        self._has_final = np.full(buffer.valid.shape, self._is_next_step)
        self._upload_origin()
        with torch.no_grad(), torch_threads(self._threads):
            step_infos = [self._step(step) for step in range(buffer.num_steps)]
            outcomes = Outcomes._make(
                readback.array(getattr(buffer, name)) for name in Outcomes._fields
            )
            first_errors = self._find_errors()
            readback.read()  # until now, the arrays above were placeholders
        if self._finals is not None:
            buffer.finals = FinalObservations(None, flat(self._finals))
        self._raise_errors(first_errors, outcomes)
        info_sums = InfoSums()
        for infos, ended in zip(step_infos, outcomes.terminated | outcomes.truncated, strict=True):
            if len(infos) and ended.any():
                info_sums.add_batch(infos, ended)
        return SamplerOutput(None, info_sums, outcomes)

    def _upload_origin(self) -> None:
        if self._codec.has_high_precision:
            upload(torch.from_numpy(self._buffer.origin), self._tensor_codec.origin)

    def _step(self, step: int) -> Infos:
        """Play one step. Return its infos, which can be used once they have been read back."""
        buffer, codec = self._buffer, self._codec
        samples, log_probs, state = self._draw(buffer.observations[step], buffer.actions[step])
        buffer.actions[step], buffer.log_probs[step] = samples, log_probs
        actions = self._tensor_codec.decode(samples)
        observations, rewards, terminated, truncated, infos = self._envs.raw_step(actions)
        terminated, truncated = self._flags(terminated, truncated, infos)
        ended = terminated | truncated
        buffer.valid[step] = valid = ~(self._resetting | self._finished)
        buffer.rewards[step] = self._column(rewards).where(valid, 0)
        buffer.terminated[step], buffer.truncated[step] = terminated & valid, truncated & valid
        if codec.time_limit:
            self._steps_left -= valid.double()
            flags = buffer.terminated[step], buffer.truncated[step]
            unused_steps = restart_countdowns(self._steps_left, *flags, codec.time_limit)
            self._truncated_early |= unused_steps > 0
            self._past_time_limit |= self._steps_left == 0

        rows = buffer.observations[step + 1]
        if self._is_next_step:
            # After an episode's end, the next row holds its final observation and memory state.
            # That observation may be NaN if it is terminal, and its mask may allow nothing.
            self._observe(observations, infos, rows, ~terminated)
            rows[:, : codec.num_features].masked_fill_(terminated[:, None], 0)
            rows[:, codec.mask].masked_fill_(ended[:, None], 1)
            is_new_episode, self._resetting = self._resetting, ended
        else:
            self._observe(observations, infos, rows, None)
            self._keep_finals(step, info_entry(infos, *FINAL_KEYS), state)
            is_new_episode = ended
        if state is not None:
            rows[:, codec.state] = state.masked_fill(is_new_episode[:, None], 0)
        if self._whole_episodes:
            self._finished = self._finished | ended
        return self._readback.infos(infos, buffer.num_envs)

    def _column(self, values: object) -> Tensor:
        return torch.as_tensor(values, device=self._buffer.device).reshape(self._buffer.num_envs)

    def _flags(self, terminated: object, truncated: object, infos: Infos) -> tuple[Tensor, Tensor]:
        """Terminated and truncated, also from an env that gives one flag and marks its timeouts."""
        done = self._column(terminated).bool()
        flags = done, done & False if truncated is None else self._column(truncated).bool()
        for marks in other_libraries.timeout_marks(infos, self._envs.timeout_keys):
            flags = other_libraries.apply_timeout_marks(*flags, self._column(marks).bool())
        return flags

    def _observe(
        self, observations: object, infos: Infos, rows: Tensor, checked: Tensor | None
    ) -> None:
        """Write the observations, the time left and the masks."""
        self._write(observations, rows, checked)
        self._codec.write_time(self._steps_left, rows, torch.clamp_max)
        if self._codec.mask_size:
            masks = self._envs.raw_masks(observations, infos)
            try:
                rows[:, self._codec.mask] = self._tensor_codec.flat_masks(masks, len(rows))
            except BadEnvOutput as error:
                raise error.in_batch_from(0) from None

    def _write(self, observations: object, rows: Tensor, checked: Tensor | None) -> None:
        """Encode observations. Only the `checked` ones must be in the space; None is for all."""
        try:
            for check in self._checks:
                check.check(observations, checked)
        except BadEnvOutput as error:
            raise error.in_batch_from(0) from None
        self._tensor_codec.write(observations, rows)

    def _keep_finals(self, step: int, finals: object, state: Tensor | None) -> None:
        """Store the final observations in a step's infos, if there are any."""
        buffer = self._buffer
        if isinstance(finals, np.ndarray | list):  # gymnasium's form: one for each env, or None
            self._has_final[step] = [final is not None for final in finals]
            if not self._has_final[step].any():
                return
            filler = finals[self._has_final[step].argmax()]
            trees = [filler if final is None else final for final in finals]
            finals = map_leaves(self._codec.space, lambda *leaves: torch.stack(leaves), *trees)
        elif finals is None:
            return
        else:
            self._has_final[step] = True
        if self._finals is None:
            self._finals = buffer.zeros(buffer.observations[1:].shape, np.float32)
        timed_out = buffer.truncated[step] > buffer.terminated[step]
        self._write(finals, self._finals[step], timed_out)
        if state is not None:
            self._finals[step, :, self._codec.state] = state

    def _find_errors(self) -> _FirstErrors:
        buffer, first_index = self._buffer, self._readback.first_index
        is_acted_on = torch.cat([buffer.valid, ~self._resetting[None]])
        bad_rows = is_acted_on & ~self._codec.are_finite(buffer.observations)
        bad_rows[:-1] |= ~buffer.rewards.isfinite()
        bad_final = np.array(-1)
        if self._finals is not None:
            timed_out = buffer.truncated > buffer.terminated
            bad_final = first_index(timed_out & ~self._codec.are_finite(self._finals))
        return _FirstErrors(
            bad_values=[check.first_bad_env(self._readback) for check in self._checks],
            truncated_early=first_index(self._truncated_early),
            past_time_limit=first_index(self._past_time_limit),
            bad_action=first_index(buffer.valid & ~buffer.log_probs.isfinite()),
            bad_row=first_index(bad_rows),
            bad_final=bad_final,
        )

    def _raise_errors(self, first: _FirstErrors, outcomes: Outcomes) -> None:
        """Raise as the host's loop would. To explain an error, this may read the device again."""
        buffer, num_envs = self._buffer, self._buffer.num_envs
        time_limit = self._codec.time_limit or 0
        if first.truncated_early >= 0:
            warn_of_early_truncation(time_limit)

        # Only a learner that bootstraps needs the final observations, and raises this.
        buffer.finals_error = None
        is_missing = outcomes.truncated & ~outcomes.terminated & ~self._has_final
        if is_missing.any():
            buffer.finals_error = missing_final_observation(int(is_missing.argmax()) % num_envs)
        elif first.bad_final >= 0:
            buffer.finals_error = not_finite(int(first.bad_final) % num_envs, "a final observation")
            if self._is_next_step:  # it is also a row of the rollout, where NaN would spread
                raise buffer.finals_error

        for check, bad_env in zip(self._checks, first.bad_values, strict=True):
            if bad_env >= 0:
                raise check.error(int(bad_env))
        if first.bad_action >= 0:  # before the NaN that the env made of that action
            step, env = divmod(int(first.bad_action), num_envs)
            raise bad_action_error(buffer, to_host(buffer.observations[step, env : env + 1]), env)
        if first.past_time_limit >= 0:
            raise time_limit_exceeded(int(first.past_time_limit), time_limit)
        if first.bad_row >= 0:
            raise buffer.bad_row_error(int(first.bad_row))
