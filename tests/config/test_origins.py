"""Each value knows where it came from, and what `auto` chose is chosen again for another job."""

import typing
from pathlib import Path

import pytest
from helpers import train, trainer
from toy_envs import probe

import vecpg
from vecpg.commands.cli import main
from vecpg.config import defaults, toml_file
from vecpg.config.keywords import Keywords
from vecpg.config.options import OPTIONS
from vecpg.config.origins import Origin
from vecpg.runs.folder import read_summary


def test_the_origin_of_each_value(tmp_path):
    (tmp_path / "a.toml").write_text("algo = 'ppo'\nclip_coef = 0.1\nent_coef = 0.1")
    with trainer("Pendulum-v1", config="a.toml", ent_coef=0.2, device="cpu") as run:
        origins = run.config.in_effect().origins
    assert origins["clip_coef"] is Origin.FILE
    assert origins["ent_coef"] is origins["device"] is Origin.CALLER
    assert origins["gamma"] is Origin.PRESET
    assert origins["max_grad_norm"] is Origin.DEFAULT
    assert origins["engine"] is origins["vectorization"] is Origin.AUTO


@pytest.mark.parametrize(("named", "engine"), [({}, "compiled"), ({"engine": "torch"}, "torch")])
def test_a_variation_keeps_what_was_named_and_chooses_the_rest_again(named, engine):
    folder = train("CartPole-v1", memory="gru", total_timesteps=32, **named).run_dir
    with trainer(None, config=folder, memory="none") as run:
        assert run.config.engine == engine


def test_a_named_path_is_not_dropped_in_silence():
    folder = train("CartPole-v1", vectorization="compiled", total_timesteps=32).run_dir
    with pytest.raises(vecpg.InputError, match="needs --engine compiled"):
        trainer(None, resume=folder, engine="torch")
    with trainer(None, resume=folder, engine="torch", vectorization="auto") as run:
        assert run.config.vectorization == "native"


def test_naming_workers_on_a_resume_ends_autos_choice_to_stay_in_the_process():
    with trainer(probe, run_dir="run", cores=2) as run:
        assert (run.config.vectorization, run.config.num_workers) == ("workers", 0)
    with trainer(probe, resume="run", vectorization="workers") as run:
        assert run.config.num_workers == run.config.cores


def test_a_command_reads_its_file_once_and_resolves_twice(monkeypatch, tmp_path):
    calls = []

    def counted(function):
        return lambda *arguments: calls.append(function.__name__) or function(*arguments)

    monkeypatch.setattr(toml_file, "_read_table", counted(toml_file._read_table))
    monkeypatch.setattr(defaults, "_with_sizes", counted(defaults._with_sizes))
    (tmp_path / "a.toml").write_text("total_timesteps = 32\ncurves = false")
    assert main(["train", "--config", "a.toml"]) == 0
    assert calls == ["_read_table", "_with_sizes", "_with_sizes"]


def test_editors_know_every_option():
    assert typing.get_type_hints(Keywords).keys() ^ OPTIONS.keys() == {"num_seeds", "no_preset"}


def test_an_edit_to_a_runs_config_is_the_users_choice():
    file = train(probe, total_timesteps=32).run_dir / "config.toml"
    file.write_text(file.read_text().replace('engine = "compiled"', 'engine = "torch"', 1))
    with trainer(probe, config=file) as run:
        assert run.config.engine == "torch"


def test_torch_code_makes_auto_choose_again():
    folder = train("CartPole-v1", total_timesteps=32).run_dir
    with trainer(None, config=folder, extra_loss=lambda policy, batch: batch.values) as run:
        assert (run.config.engine, run.config.vectorization) == ("torch", "native")


@pytest.mark.parametrize(
    ("stored", "path"),
    [
        ("vectorization = 'workers'", "workers"),
        ("vectorization = 'native'\nautoreset = 'next-step'", "compiled"),
    ],
)
def test_a_format_1_config_with_another_env(stored, path, tmp_path):
    (tmp_path / "old.toml").write_text(f"format_version = 1\n{stored}")
    with trainer("CartPole-v1", config="old.toml") as run:
        assert run.config.vectorization == path


def test_seeds_resume_again_after_a_change_of_engine():
    train("CartPole-v1", num_seeds=2, cores=1, total_timesteps=32, run_dir="run")
    train(None, resume="run", engine="torch", total_timesteps=64)
    assert toml_file.read_options(Path("run"))["vectorization"] != "compiled"
    train(None, resume="run", total_timesteps=96)
    assert read_summary(Path("run"))["steps"] == 2 * 96
