"""A run's evaluations: the periodic ones, and the last."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager

from vecpg.config.options import flag
from vecpg.envs.adapters.async_vector_env import FORKS
from vecpg.envs.adapters.autoreset import stated_mode
from vecpg.envs.adapters.true_score import use_true_score
from vecpg.envs.interface import Envs
from vecpg.envs.source import ONE_PER_PROCESS, EnvSource, require_reachable
from vecpg.errors import EnvError, InputError
from vecpg.rollout.workers.placement import named_workers, place_envs
from vecpg.rollout.workers.pool import WorkerPool
from vecpg.trainer.evaluation import Evaluation, envs_at_once, is_made, opened, play, require_fit
from vecpg.trainer.job import Job
from vecpg.trainer.setup import Setup

# The best policy is picked on other episodes than those that the run finally reports.
_PERIODIC_SEEDS = 1 << 32


class Evaluator:
    def __init__(self, setup: Setup, job: Job) -> None:
        self._setup, self._config, config = setup, setup.config, setup.config
        self._seed = config.seed if config.eval_seed is None else config.eval_seed
        self._is_separate = setup.has_eval_env or bool(config.eval_env_id)  # from the training env
        self._stack = ExitStack()
        self._periodic_envs: Envs | None = None
        self._source = job.code.eval_env if self._is_separate else job.env
        if is_made(self._source):
            self._limit = config.eval_max_episode_steps
            self._check_made(is_in_training=self._source is job.env)
        else:
            source = EnvSource.for_evaluation(job.env, config, job.code.eval_env)
            self._source = source.evaluating(self._seed, bool(setup.mask_source))
            self._limit = source.max_episode_steps
        self._is_one_per_process = config.has_process_per_env and not is_made(setup.envs.source)
        self._count = envs_at_once(self._source, config.eval_episodes or 1, config.num_envs)
        self._check_early()

    def periodic(self) -> Evaluation:
        """On envs of its own, which stay open for the next time. All ranks get the result."""
        seed, process_group = self._seed + _PERIODIC_SEEDS, self._setup.process_group
        return process_group.on_rank_zero(lambda: self._play(self._kept_open(), seed))

    def final(self) -> Evaluation:
        """It closes the training envs first, as a simulator may allow no others beside them."""
        training = self._setup.envs
        self.close()
        if self._source is training.source:
            with use_true_score(self._source):
                return self._play(training.current, self._seed)
        training.close()
        with ExitStack() as stack:
            with self._explaining_failure(training_is_open=False):
                envs = stack.enter_context(self._final_envs())
            return self._play(envs, self._seed)

    def close(self) -> None:
        self._periodic_envs = None
        self._stack.close()

    def _final_envs(self) -> AbstractContextManager[Envs]:
        """In workers if training had them, and evaluation takes several envs of the same kind."""
        source, count, sampling = self._source, self._count, self._setup.envs.config
        if not ((workers := sampling.num_workers) and isinstance(source, EnvSource)):
            return self._opened(count)
        if self._is_separate or source.prefers_native or count == 1:
            return self._opened(count)
        if sampling.auto_sampling:
            return closing(place_envs(source, count, min(workers, count), in_loop=False).envs)
        return closing(self._in_workers(source, count))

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

    def _kept_open(self) -> Envs:
        if self._periodic_envs is None:
            self._periodic_envs = self._stack.enter_context(self._opened(self._count))
        return self._periodic_envs

    def _opened(self, count: int) -> AbstractContextManager[Envs]:
        config, source, policy = self._config, self._source, self._setup.policy
        if not isinstance(source, EnvSource):
            autoreset = stated_mode(source) or config.autoreset
            return opened(source, count, False, autoreset, config.timeout_key, policy)
        if self._is_one_per_process and not source.prefers_native:
            return closing(self._in_workers(source, count))
        native = config.vectorization == "native" and not (self._is_separate or source.wrappers)
        autoreset = config.autoreset if native else None
        return opened(source, count, native, autoreset, config.timeout_key, policy)

    def _in_workers(self, source: EnvSource, count: int) -> WorkerPool:
        workers = count if self._is_one_per_process else min(self._config.num_workers or 1, count)
        if self._config.vectorization == "async" and FORKS:  # as training's processes were
            return WorkerPool(source, count, workers, fork=True)
        return named_workers(source, count, workers)

    def _play(self, envs: Envs, seed: int) -> Evaluation:
        return play(self._setup.policy, envs, self._config.eval_episodes, seed, self._limit)
