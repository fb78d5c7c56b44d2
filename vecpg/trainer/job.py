"""What a caller asks for: an env, options, and code of their own. This module imports no torch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from vecpg.config.keywords import Keywords
from vecpg.config.method import with_method
from vecpg.config.options import Config, check_options
from vecpg.config.origins import Origin, Settings
from vecpg.config.precedence import FromPython, merge_sources
from vecpg.errors import InputError
from vecpg.system.distributed import ProcessGroup, join_process_group

if TYPE_CHECKING:
    from vecpg.engines.torch.engine import ExtraLoss
    from vecpg.policy.model import UserModule


class TrainKeywords(Keywords, total=False):
    """The keyword arguments of `train`, `Trainer` and `sweep`."""

    eval_env: object
    encoder: UserModule
    actor: UserModule
    critic: UserModule
    extra_loss: ExtraLoss | None


class UserCode(NamedTuple):
    """The arguments that are no options, as no file or flag can hold them."""

    eval_env: object = None
    encoder: UserModule = None
    actor: UserModule = None
    critic: UserModule = None
    extra_loss: ExtraLoss | None = None

    @property
    def modules(self) -> dict[str, UserModule]:
        """Those that are given, by role."""
        modules = {"encoder": self.encoder, "actor": self.actor, "critic": self.critic}
        return {role: module for role, module in modules.items() if module is not None}

    @property
    def description(self) -> str | None:
        """For `JobTraits.user_code`."""
        return "your own code" if self.needs_torch else None

    @property
    def needs_torch(self) -> bool:
        return bool(self.modules or self.extra_loss)


class Job(NamedTuple):
    env: object  # None if the settings have its id
    settings: Settings
    code: UserCode
    process_group: ProcessGroup

    @classmethod
    def from_arguments(cls, env: object, arguments: Mapping[str, Any]) -> Job:
        """Check the arguments, join torchrun's ranks if there are any, and read option files."""
        code = UserCode._make(map(arguments.get, UserCode._fields))
        if code.extra_loss is not None and not callable(code.extra_loss):
            raise InputError("extra_loss must be a function of the policy and a batch")
        options = {name: arguments[name] for name in arguments if name not in UserCode._fields}
        given = _with_env(check_options(options), env)
        process_group = join_process_group(given.get("rank_timeout", Config.rank_timeout))
        python_env = None if isinstance(env, str) else env
        settings = merge_sources(given, FromPython(python_env, code.needs_torch), process_group)
        with_method(settings)  # refuses options that contradict each other
        return cls(python_env, settings, code, process_group)

    def with_options(self, **options: object) -> Job:
        return self._replace(settings=self.settings.overridden_by(check_options(options)))

    def with_stored_options(self) -> Job:
        """With `resume`, add the options of the run in `run_dir`, if there is one yet."""
        if not self.settings.get("resume"):
            return self
        given = self.settings.without(self.settings.names_from(Origin.AUTO))  # the run has its own
        python = FromPython(self.env, self.code.needs_torch)
        return self._replace(settings=merge_sources(given, python, self.process_group))


def _with_env(given: Settings, env: object) -> Settings:
    """Add the options that the env argument implies."""
    if env is not None and "env_id" in given:
        raise InputError("pass an env or an env_id, not both")
    if isinstance(env, str):
        return given.overridden_by(check_options({"env_id": env}))
    if isinstance(env, list | tuple) and env:
        if (num_envs := given.get("num_envs", len(env))) != len(env):
            raise InputError(f"the list has {len(env)} envs, so leave out num_envs={num_envs}")
        return given.overridden_by({"num_envs": len(env)})
    return given
