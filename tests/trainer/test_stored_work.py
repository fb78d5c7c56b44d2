"""Opening a run changes nothing in it, a failed save is noticed, and files are read as written."""

import json
import shutil
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import sample_runs
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from helpers import ROOT, files_in, python, train, trained, trainer, weights
from torch import nn
from toy_envs import Endless, Faulty, probe

import vecpg
from vecpg.commands.cli import main
from vecpg.config.toml_file import read_options
from vecpg.runs.folder import read_metrics, read_summary
from vecpg.trainer import store

RUN = Path("run")
SHORT = {"num_envs": 2, "num_steps": 4, "total_timesteps": 32}


def full_disk(path, _):
    raise vecpg.StorageError(f"cannot write {path}: No space left on device")


USES = {
    "close": lambda run: run.close(),
    "with": lambda run: run.__exit__(),
    "loop": iter,
    **{
        name: lambda run, name=name: getattr(run, name) for name in ("policy", "summary", "run_dir")
    },
}


@pytest.mark.parametrize("use", USES)
def test_a_save_that_fails_after_break_is_raised_at_the_next_use(use, monkeypatch, capsys):
    run = trainer(probe, run_dir=RUN, quiet=False, **SHORT)
    for _ in run:
        monkeypatch.setattr(store, "write_archive", full_disk)
        break
    printed = capsys.readouterr()
    assert "No space left" in printed.err and "Saved to" not in printed.out
    with pytest.raises(vecpg.StorageError, match="No space left"):
        USES[use](run)
    monkeypatch.setattr(store, "write_archive", vecpg.system.files.write_archive)
    assert list(run)[-1].steps == 32
    assert np.array_equal(weights(vecpg.load(RUN)), weights(run.policy))


def test_a_loop_that_is_open_when_python_exits_is_saved():
    script = f"""
import toy_envs, vecpg
loop = iter(vecpg.Trainer(toy_envs.probe, run_dir="run", quiet=True, curves=False, **{SHORT}))
next(loop)
"""
    assert python("-c", script).stderr == ""
    assert read_summary(RUN)["steps"] == 8
    assert trained(probe, resume=RUN).reports[0].steps == 16


def test_an_evaluation_that_fails_after_break_is_raised_too():
    broken = partial(Faulty, "raise", first_seed=2**30, culprit=0)
    with (
        pytest.raises(vecpg.EnvError, match="gearbox"),
        trainer(Endless, eval_env=broken, eval_episodes=1, run_dir=RUN, **SHORT) as run,
    ):
        for _ in run:
            break
    assert np.array_equal(weights(vecpg.load(RUN)), weights(run.policy))


@pytest.mark.parametrize("seeds", [None, 2])
def test_opening_a_finished_run_changes_nothing(seeds):
    train("CartPole-v1", run_dir=RUN, eval_episodes=2, num_seeds=seeds, curves=True, **SHORT)
    folders = [RUN, *RUN.glob("seed-*")]
    before = list(map(files_in, folders))
    if not seeds:
        trainer(None, resume=RUN, total_timesteps=999, learning_rate=1).close()
        assert trained(None, resume=RUN, eval_episodes=0).reports == []
    vecpg.train(resume=RUN, quiet=True)
    assert list(map(files_in, folders)) == before


def test_a_finished_run_that_lacks_its_evaluation_gets_one():
    train(probe, run_dir=RUN, **SHORT)
    train(probe, resume=RUN, eval_episodes=1, total_timesteps=9)
    assert [read_options(RUN)[name] for name in ("eval_episodes", "total_timesteps")] == [1, 32]
    assert (read_summary(RUN)["eval_return"], read_summary(RUN)["steps"]) == (6, 32)


def test_a_fault_in_an_env_loses_no_update():
    options = SHORT | {"num_steps": 2, "report_steps": 32}
    run = trainer(partial(Faulty, "reward", culprit=0), run_dir=RUN, **options)
    with pytest.raises(vecpg.EnvError, match=r"(?s)a reward that is NaN.*from step 8\."):
        list(run)
    with trainer(Endless, resume=RUN) as resumed:
        assert np.array_equal(weights(resumed.policy), weights(run.policy))
        assert [report.steps for report in resumed] == [32]


def test_a_policy_that_is_ahead_of_its_checkpoint_is_not_replaced_by_an_older_one():
    run = trainer(probe, run_dir=RUN, **SHORT | {"total_timesteps": 48})
    first_checkpoint = (RUN / "checkpoint.npz").read_bytes()
    for report in run:
        if report.steps == 24:
            break
    (RUN / "checkpoint.npz").write_bytes(first_checkpoint)
    resumed, stored = trainer(probe, resume=RUN, checkpoint_seconds=0), []
    for _ in resumed:
        stored.append(json.loads(str(np.load(RUN / "policy.npz")["description"]))["steps"])
    assert stored == [24, 24, 24, 32, 40, 48]


class Spaced(gym.Env):
    def __init__(self, seen, acts, limit=5):
        self.observation_space, self.action_space, self.limit = seen, acts, limit

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def spaced(seen=None, acts=None, limit=5):
    seen = seen or Dict([("a", Box(0, 1, (2,))), ("b", Box(0, 1, (2,)))])
    return lambda: gym.wrappers.TimeLimit(Spaced(seen, acts or Box(0, 1e-9, (2,))), limit)


@pytest.mark.parametrize(
    ("other", "can_start_from_it"),
    [
        (spaced(Dict(a=Box(0, 1, (2,)), c=Box(0, 1, (2,)))), False),
        (spaced(Dict([("b", Box(0, 1, (2,))), ("a", Box(0, 1, (2,)))])), False),
        (spaced(Dict(a=Box(0, 1, (2,)), b=Discrete(2))), False),
        (spaced(Dict(a=Box(0, 1, (2,)), b=MultiBinary(2))), False),
        (spaced(Dict(a=Box(0, 1, (2,)), b=Box(0, 1, (1, 2)))), False),
        (spaced(acts=Box(0, 5e-9, (2,))), False),
        (spaced(Dict(a=Box(0, 1, (2,)), b=Box(0, 7, (2,)))), True),
        (spaced(limit=6), True),
    ],
)
def test_a_run_goes_on_only_with_an_env_that_means_the_same(other, can_start_from_it):
    train(spaced(), run_dir=RUN, **SHORT)
    before = files_in(RUN)
    with pytest.raises(vecpg.InputError, match=r"does not fit|time limit 5, not 6"):
        train(other, resume=RUN, total_timesteps=64)
    assert files_in(RUN) == before
    if can_start_from_it:
        assert trained(other, init_from=RUN, **SHORT).report.steps == 32
    else:
        with pytest.raises(vecpg.InputError, match="does not fit"):
            trainer(other, init_from=RUN)


def test_a_policy_that_observes_the_time_needs_its_own_limit():
    train(spaced(), truncation="finite-horizon", run_dir=RUN, **SHORT)
    with pytest.raises(vecpg.InputError, match="is 5 there, and 6 here"):
        trainer(spaced(limit=6), init_from=RUN)


def small(activation=nn.Tanh, outputs=2):
    return nn.Sequential(nn.Linear(4, 8), activation(), nn.Linear(8, outputs))


def test_policies_that_were_given_one_module_are_independent():
    module, options = small(), {"num_steps": 8, "total_timesteps": 384}
    first = train("CartPole-v1", encoder=module, **options)
    assert first.trunk.encoder is module
    trained_weights = weights(first)
    loaded = vecpg.load(first.run_dir, encoder=module)
    second = train("CartPole-v1", encoder=lambda: module, seed=1, **options)
    vecpg.load(first.run_dir, encoder=module)
    for policy in (first, loaded):
        assert np.array_equal(weights(policy), trained_weights)
    assert np.array_equal(weights(second), weights(vecpg.load(second.run_dir, encoder=small)))


def test_a_run_whose_module_is_given_to_another_goes_on_with_a_copy():
    def run(module):
        return trainer("CartPole-v1", encoder=module, num_steps=8, total_timesteps=512)

    module, same = small(), small()
    same.load_state_dict(module.state_dict())
    disturbed, alone = run(module), run(same)
    for _ in disturbed:
        list(run(module))
    list(alone)
    assert np.array_equal(weights(disturbed.policy), weights(alone.policy))


@pytest.mark.parametrize(("role", "outputs"), [("encoder", 3), ("actor", 2), ("critic", 1)])
def test_a_module_that_computes_something_else_is_refused(role, outputs):
    right, wrong = ({role: partial(small, kind, outputs)} for kind in (nn.ReLU, nn.GELU))
    policy = train("CartPole-v1", run_dir=RUN, **SHORT | right)
    assert np.array_equal(weights(vecpg.load(RUN, **right)), weights(policy))
    for attempt in (partial(vecpg.load, RUN), partial(trainer, None, resume=RUN)):
        with pytest.raises(vecpg.InputError, match=f"your {role} computes something else"):
            attempt(**wrong)


class Unusual(nn.Module):
    """It looks its input up, counts its calls, and has a marker of NaN and a derived weight."""

    def __init__(self, activation=torch.tanh):
        super().__init__()
        self.table, self.activation = nn.Embedding(3, 300), activation
        self.linear = nn.utils.weight_norm(nn.Linear(300, 9))
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("unset", torch.tensor(np.nan))

    def forward(self, seen):
        self.calls += 1
        rows = self.table(seen["a"][:, 0].long())
        return torch.cat([rows, self.activation(self.linear(rows))], 1)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_an_unusual_module_and_a_huge_part_that_no_network_reads():
    env = spaced(Dict(a=Box(0, 2, (1,), np.int64), b=Discrete(2**40)))
    options = SHORT | {"norm_obs": False, "actor_keys": ["a"], "critic_keys": ["a"]}
    calls = train(env, encoder=Unusual, checkpoint_seconds=0, **options).trunk.encoder.calls
    policy = train(env, encoder=(module := Unusual()), run_dir=RUN, **options)
    loaded = vecpg.load(RUN, encoder=module)
    assert np.array_equal(weights(loaded), weights(policy))
    assert loaded.trunk.encoder.calls == module.calls == calls
    with pytest.raises(vecpg.InputError, match="computes something else"):
        vecpg.load(RUN, encoder=Unusual(torch.relu))


def test_an_image_of_another_brightness_is_not_evaluated():
    dark, bright = (Box(0, high, (16, 16, 1)) for high in (1, 255))
    with pytest.raises(vecpg.InputError, match="the env that it was trained on"):
        vecpg.evaluate(vecpg.Policy(dark, Discrete(2)), spaced(bright, Discrete(2)))


@pytest.mark.parametrize("name", ["run-format-1-own-code", "run-format-2"])
def test_a_sample_run_opens_acts_as_before_and_resumes(name):
    shutil.copytree(ROOT / "tests" / "data" / name, RUN)
    expected, code = (
        json.loads((RUN / "expected.json").read_text()),
        {"encoder": sample_runs.encoder},
    )
    policy, seen = vecpg.load(RUN, **code), np.array(sample_runs.OBSERVATIONS)
    np.testing.assert_allclose(policy.act(seen)[:, 0], expected["actions"], atol=1e-5)
    np.testing.assert_allclose(policy.value(seen), expected["values"], atol=1e-5)
    np.testing.assert_allclose(policy.act(seen + 1e-6)[:, 0], expected["actions"], atol=1e-4)
    assert vecpg.load(RUN / "best_policy.npz", **code).act(seen).shape == (3, 1)
    log = read_metrics(RUN)
    run = trained(sample_runs.Dial, resume=RUN, total_timesteps=10_240, eval_episodes=20, **code)
    assert read_metrics(RUN)[: len(log)] == log and run.evaluation > 0.9
    # Format 2 also holds what set_attr did.
    assert (run.report.episodic_return > 1) == (name == "run-format-2")


def test_a_released_run_repeats_from_its_config():
    config = ROOT / "tests" / "data" / "run-format-1" / "config.toml"
    assert trained(None, config=config, total_timesteps=99).config.vectorization == "workers"


def paying(amount):
    return lambda: probe(reward=amount)


@pytest.mark.parametrize(
    "differing",
    [
        lambda amount: {"env": paying(amount)},
        lambda amount: {"env": "Probe-v0", "eval_env": paying(amount)},
        lambda amount: {"env": "Probe-v0", "wrappers": [lambda env: env]},
        lambda amount: {"env": "Probe-v0", "encoder": partial(nn.Linear, 1, amount)},
        lambda amount: {"env": "Probe-v0", "extra_loss": lambda _, batch: amount * batch.values},
    ],
)
def test_runs_with_unnamed_code_merge_only_within_one_folder(differing):
    for amount in (1, 2):
        train(seed=amount, run_dir=f"runs/{amount}", **SHORT | differing(amount))
    assert list(vecpg.plot("runs/1", "runs/2").curves) == [str(Path("runs", n)) for n in "12"]
    assert [curve.seeds for curve in vecpg.plot("runs").curves.values()] == [2]


def test_a_run_with_an_encoder_is_no_seed_of_one_without():
    train("Probe-v0", run_dir="runs/a", engine="torch", **SHORT)
    train("Probe-v0", run_dir="runs/b", seed=1, encoder=partial(nn.Linear, 1, 2), **SHORT)
    assert list(vecpg.plot("runs").curves) == ["no own code", "own encoder"]


def test_info_keys_are_plotted_as_text(capsys):
    class Reporting(Endless):
        def step(self, action):
            info = {
                "episodic_return": 7,
                r"$\nonsense_$": 8,
                "steps": 9,
                "a": {"x": 1},
                "b": {"x": 2},
            }
            return *super().step(action)[:2], True, False, info

    train(Reporting, run_dir=RUN, **SHORT)
    for metric, value in [
        ("episodic_return", 1),
        ("infos/episodic_return", 7),
        (r"$\nonsense_$", 8),
    ]:
        (curve,) = vecpg.plot(RUN, metric=metric, output="plot.png").curves.values()
        assert curve.estimate.iqm[-1] == value
    assert main(["plot", "run", "--metric", "x"]) == 2
    assert "ambiguous. Give one of: infos/a/x, infos/b/x" in capsys.readouterr().err
