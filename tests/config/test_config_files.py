"""Options from TOML files, and which source wins."""

from pathlib import Path

import pytest
from helpers import trained, trainer
from toy_envs import probe

import vecpg
from vecpg.config.toml_file import read_options

TEXT = (
    'algo = "ppo"  # größer\nnum-envs = 3\n[network]\nhidden_sizes = [5]\n[env_kwargs]\ng = 2.0\n'
)
OPTIONS = {"algo": "ppo", "num_envs": 3, "hidden_sizes": (5,), "env_kwargs": {"g": 2.0}}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_flags_override_the_file(encoding, newline):
    Path("a.toml").write_text(TEXT, encoding, newline=newline)
    assert read_options(Path("a.toml")) == OPTIONS
    with trainer("Pendulum-v1", config="a.toml", num_envs=4) as run:
        assert (run.config.algo, run.config.num_envs, run.envs.get_attr("g")[0]) == ("ppo", 4, 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"learning_rat = 0.1", "a.toml.*did you mean --learning-rate"),
        (b"gamma = 2", "a.toml.*--gamma must be"),
        (b"gamma = ", "not valid TOML.*(line 1|end of document)"),
        (b'run_dir = "C:\\Users\\me"', "single quotes"),
        (b"num_envs = 2\nnum-envs = 3", "set twice"),
        (b"format_version = 3", "Upgrade"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        (TEXT.encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_bad_file_names_the_cause(content, message):
    Path("a.toml").write_bytes(content)
    with pytest.raises(vecpg.InputError, match=message):
        trainer(None, config="a.toml")


@pytest.mark.parametrize(
    "change", [{"algo": "a2c"}, {"memory": "gru"}, {"env_id": "Taxi-v4"}, {"vectorization": "sync"}]
)
def test_a_runs_config_is_a_start_for_a_variation(change):
    first = trained("CartPole-v1", algo="ppo", gamma=0.5, total_timesteps=99)
    run = trained(None, config=first.run_dir, **change)
    assert (change | {"gamma": 0.5}).items() <= run.config.in_effect().items()


def test_python_objects_must_be_given_again():
    wrappers = [lambda env: env]
    folder = trained(probe, wrappers=wrappers, total_timesteps=9).run_dir
    with pytest.raises(vecpg.InputError, match="Pass --wrappers again"):
        trainer(probe, resume=folder)
    assert trained(probe, resume=folder, wrappers=wrappers, total_timesteps=20).report.steps == 32
