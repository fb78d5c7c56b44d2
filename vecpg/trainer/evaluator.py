"""A run's evaluations: the periodic ones, and the last."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from vecpg.config.options import flag
from vecpg.envs.adapters.async_vector_env import FORKS
from vecpg.envs.adapters.autoreset import stated_mode
from vecpg.envs.adapters.true_score import use_true_score
from vecpg.envs.interface import Envs
from vecpg.envs.source import ONE_PER_PROCESS, EnvSource, require_reachable
from vecpg.errors import EnvError, InputError
from vecpg.rollout.workers.placement import named_workers, place
from vecpg.rollout.workers.pool import WorkerPool
from vecpg.trainer.evaluation import Evaluation, envs_at_once, is_made, opened, play, require_fit
from vecpg.trainer.setup import Setup

# The best policy is picked on other episodes than those that the run finally reports.
_PERIODIC_SEEDS = 1 << 32


class Evaluator:
    def __init__(self, setup: Setup, env: Any, eval_env: Any) -> None:
        self._setup, self._config, config = setup, setup.config, setup.config
        self._seed = config.seed if config.eval_seed is None else config.eval_seed
        self._is_separate = eval_env is not None or bool(config.eval_env_id)
        self._stack = ExitStack()
        self._envs: Envs | None = None
        self._source: Any = eval_env if self._is_separate else env
        if is_made(self._source):
            self._limit = config.eval_max_episode_steps
            self._check_made(eval_env is env or not self._is_separate)
        else:
            masked = bool(setup.policy.observation_codec.mask_size)
            source = EnvSource.for_evaluation(env, config, eval_env)
            self._source, self._limit = (
                source.evaluating(self._seed, masked),
                source.max_episode_steps,
            )
        self._count = envs_at_once(self._source, config.eval_episodes or 1, config.num_envs)
        self._check_early()

    def in_passing(self) -> Evaluation:
        """On envs of its own, which stay open for the next time. All ranks get the result."""
        seed = self._seed + _PERIODIC_SEEDS
        evaluation: Evaluation = self._setup.process_group.on_rank_zero(
            lambda: self._play(self._kept_open(), seed)
        )
        return evaluation

    def at_end(self) -> Evaluation:
        training, source = self._setup.envs, self._source
        self.close()
        if source is training.source:
            with use_true_score(source):
                return self._play(training.current, self._seed)
        workers, was_auto = training.choices["num_workers"], training.are_in_auto_workers
        training.close()
        with ExitStack() as stack:
            with self._explaining_failure(training_is_open=False):
                if not workers or self._is_separate or source.prefers_native or self._count == 1:
                    envs = stack.enter_context(self._opened(self._count))
                elif was_auto:
                    placed = place(source, self._count, min(workers, self._count), in_loop=False)
                    envs = stack.enter_context(closing(placed.envs))
                else:
                    envs = stack.enter_context(closing(self._in_workers(self._count)))
            return self._play(envs, self._seed)

    def close(self) -> None:
        self._envs = None
        self._stack.close()

    def _check_early(self) -> None:
        """Find out now, and not after training, whether the evaluation's options can work."""
        config = self._config
        is_from_function = not (is_made(self._source) or config.env_id)
        differs = self._is_separate or config.eval_env_kwargs or config.eval_wrappers is not None
        differs = differs or bool(config.eval_max_episode_steps and is_from_function)
        with ExitStack() as stack, self._explaining_failure(training_is_open=True):
            if config.eval_every and not self._setup.process_group.rank:
                envs = self._kept_open()
            elif differs and not self._reuses_listed_functions:
                envs = stack.enter_context(self._opened(1))
            else:
                return
            require_fit(self._setup.policy, envs.description, config.eval_max_episode_steps)

    @property
    def _reuses_listed_functions(self) -> bool:
        """Each may hold a port or a file, which its env in training then has already."""
        return not self._is_separate and bool(getattr(self._source, "size", None))

    @contextmanager
    def _explaining_failure(self, training_is_open: bool) -> Iterator[None]:
        """Training's envs could be made, so a second instance is the likely trouble."""
        try:
            yield
        except EnvError as error:
            hint = ONE_PER_PROCESS
            if training_is_open and self._reuses_listed_functions:
                hint = (
                    "If each env holds a port or a file, pass others for evaluation as eval_env=."
                )
            cause = str(error).removesuffix(f"\n\n{ONE_PER_PROCESS}")
            raise EnvError(f"for evaluation, {cause}\n\n{hint}") from error.__cause__

    def _check_made(self, is_in_training: bool) -> None:
        for name in ("eval_env_kwargs", "eval_wrappers"):
            if getattr(self._config, name):
                raise InputError(f"{flag(name)} cannot change an env that is already made")
        if is_in_training:
            require_reachable(self._limit, self._setup.envs.current.description.time_limit)
            if self._config.eval_every:
                raise InputError(
                    "evaluating on the vector env that is in training would cut its episodes "
                    "short. For eval_every and target_return, pass a separate eval_env=."
                )

    def _kept_open(self) -> Any:
        self._envs = self._envs or self._stack.enter_context(self._opened(self._count))
        return self._envs

    @contextmanager
    def _opened(self, count: int) -> Iterator[Envs]:
        config, source = self._config, self._source
        if self._is_one_per_process and not (is_made(source) or source.prefers_native):
            with closing(self._in_workers(count)) as workers:
                yield workers
            return
        native = config.vectorization == "native" and not self._is_separate
        native = native and not getattr(source, "wrappers", ())
        declared = config.autoreset if native else None
        if is_made(source):
            declared = stated_mode(source) or config.autoreset
        with opened(
            source, count, native, declared, config.timeout_key, self._setup.policy
        ) as envs:
            yield envs

    @property
    def _is_one_per_process(self) -> bool:
        return self._config.has_process_per_env and not is_made(self._setup.envs.source)

    def _in_workers(self, count: int) -> Any:
        workers = count if self._is_one_per_process else min(self._config.num_workers or 1, count)
        if self._config.vectorization == "async" and FORKS:  # as training's processes were
            return WorkerPool(self._source, count, workers, fork=True)
        return named_workers(self._source, count, workers)

    def _play(self, envs: Any, seed: int) -> Evaluation:
        return play(self._setup.policy, envs, self._config.eval_episodes, seed, self._limit)
