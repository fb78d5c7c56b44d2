"""The benchmarks: their arithmetic, and vecpg's side of each on a tiny input."""

import math
import re
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import ROOT, freeze_probe_critic, python, randomised, train, trained, trainer
from toy_envs import probe

from benchmarks import (
    ablations,
    defaults,
    interfaces,
    ranks,
    returns_engine,
    sac,
    sampling,
    scaling,
    survival,
    throughput,
)
from benchmarks.baseline import variance
from benchmarks.devices import sides as device_sides
from benchmarks.learning import __main__ as learning
from benchmarks.sides import with_vecpg
from benchmarks.truncation import tabular, trials
from benchmarks.workloads import SUITES

NEEDS_BENCHMARK_EXTRA = {"HalfCheetah-v5", "Hopper-v5", "LunarLander-v3"}
# One workload for each combination of code paths.
WORKLOADS = {
    (workload.vectorization, workload.algo, workload.engine, workload.feature): workload
    for _, workloads in SUITES.values()
    for workload in workloads
    if workload.env_id not in NEEDS_BENCHMARK_EXTRA
}


def test_the_reset_bug_bootstraps_from_the_first_state():
    with trainer(probe, gamma=0.9, hidden_sizes=[], num_steps=6, total_timesteps=9) as run:
        freeze_probe_critic(run.policy)
        trials.bootstrap_from_reset(run.collector)
        targets = run.learner.estimate(run.collector.collect()).targets
    np.testing.assert_allclose(targets[2::3], 3 + 0.9 * 10)


def test_exact_values_match_closed_forms_and_the_env():
    value_of_laps = 20 * 0.95**9 / (1 - 0.95**10)
    always_walk = np.tile([0.0, 1], (10, 1))
    assert tabular.harvest().best_values()[0] == pytest.approx(value_of_laps)
    assert tabular.harvest().values(always_walk)[0] == pytest.approx(value_of_laps)

    task, uniform = tabular.harvest(0.1), np.full((6, 10, 2), 0.5)
    with trainer(
        tabular.as_env(task), max_episode_steps=6, num_envs=40_000, whole_episodes=True
    ) as run:
        buffer = run.collector.collect()
    mean_return = (buffer.rewards * buffer.valid).sum(0).mean()
    assert mean_return == pytest.approx(task.values_by_steps_left(uniform, 1)[-1].mean(), rel=0.03)
    visits = (buffer.observations[:-1] * buffer.valid[..., None]).mean(1)
    np.testing.assert_allclose(visits, task.visits(uniform)[::-1], atol=0.01)


def test_the_variance_study_discounts_as_its_critic_was_trained_to():
    policy = trained("CartPole-v1", algo="reinforce", optimizer="adam", total_timesteps=2000).policy
    with closing(variance.play(policy, "CartPole-v1", seed=0)) as batches:
        samples = next(batches)
    lengths = samples.valid.sum(0).numpy()
    np.testing.assert_allclose(samples.returns[0], (1 - 0.99**lengths) / 0.01, rtol=1e-4)


def test_per_episode_gradients_equal_autograds():
    policy = randomised(trained("CartPole-v1", total_timesteps=4000).policy)
    generator = torch.Generator().manual_seed(0)
    observations = torch.randn(5, 1, 4, generator=generator)
    actions = torch.randint(2, (5, 1, 1), generator=generator)
    weights = torch.randn(5, 1, generator=generator)
    valid = torch.ones(5, 1, dtype=bool)
    samples = variance.samples_of(policy, weights, weights, valid, observations, actions)

    inputs = policy.inputs(observations[:, 0], policy.observation_normaliser.mean_scale_limit)
    (policy.evaluate_actions(inputs, actions[:, 0]).log_probs @ weights[:, 0]).backward()
    expected = [
        torch.cat([layer.weight.grad, layer.bias.grad[:, None]], 1).ravel()
        for layer in policy.actor.layers
    ]
    np.testing.assert_allclose(
        samples.episode_gradients(weights)[0], torch.cat(expected), atol=1e-5
    )


def test_the_truncation_benchmark_on_a_users_env(tmp_path):
    flags = "--env-id toy_envs:Probe-v0 --limits 2 4 --algos a2c --seeds 2 --total-timesteps 100"
    result = python("-m", "benchmarks.truncation", *flags.split(), "--output", tmp_path, cwd=ROOT)
    assert "| 2 | a2c " + "| 10.0 [10.0, 10.0] " * 5 in result.stdout, result.stderr
    assert (tmp_path / "toy_envs_Probe-v0.png").exists()


def test_each_ablation_trains_other_weights_than_the_defaults():
    def weights_of(variant):
        options = {"num_envs": 1, "num_steps": 16}  # so small that some rollouts are quiet
        options |= {"eval_episodes": 0, **variant.options}
        task = learning.Task("CartPole-v1", 60 * 16)
        with ablations.trainer_for(variant._replace(options=options), task, seed=0) as run:
            list(run)
        return torch.nn.utils.parameters_to_vector(run.policy.parameters())

    defaults, *others = map(weights_of, ablations.VARIANTS)
    for variant, weights in zip(ablations.VARIANTS[1:], others, strict=True):
        assert not torch.equal(weights, defaults), variant.name


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=lambda workload: workload.label)
def test_throughput_does_the_work_of_its_shape(workload):
    if workload.env_id.startswith("ALE/"):
        pytest.importorskip("ale_py")
    epochs, minibatches = (3, 2) if workload.algo == "ppo" else (1, 1)
    workload = workload._replace(shape=(2, 4, epochs, minibatches), rollouts=2)
    result = with_vecpg.run(workload) | {"process_seconds": 1.0}
    assert result["steps"] >= 16
    assert result["gradient_steps"] == 2 * epochs * minibatches
    peer = result | {"steps_per_second": result["steps_per_second"] / 4}
    comparison = throughput.Comparison(workload, result, peer, {}, None, None)
    assert "**4.00**" in throughput.summary_cells(comparison)


def test_devices_times_vecpg_and_the_eager_loop(monkeypatch):
    monkeypatch.setattr(device_sides, "MIN_SECONDS", 1e-9)
    threads = torch.get_num_threads()
    for side in device_sides.with_vecpg, device_sides.with_eager:
        assert side("cpu", 8, 4).keys() == {"collect", "update"}
    job = device_sides.Update(Box(-9, 9, (3,)), Box(-1, 1, (2,)), 2, 8, 1, 2)
    for side in device_sides.update_of_vecpg, device_sides.update_of_eager:
        assert math.isfinite(side(job, "cpu"))
    assert torch.get_num_threads() == threads


def test_interfaces_trains_on_gymnasiums_env_for_the_stated_steps(monkeypatch):
    name, (workload, _) = next(iter(interfaces.TRAINING.items()))
    monkeypatch.setattr(interfaces, "TRAINING", {name: (workload, [8])})
    monkeypatch.setattr(interfaces, "EPISODES", 2)
    run_dir = train("CartPole-v1", total_timesteps=64).run_dir
    results = {row: job() for row, job in interfaces.vecpg_jobs(run_dir)}
    assert results["`policy.act` on 100,000"].shape == (100_000,)
    assert len(results[interfaces.EVALUATION].returns) == 2
    assert (results[name].steps, results[name].gradient_steps) == (4096, 2 * 4 * 8)
    assert with_vecpg.run(workload)["vectorization"] == "sync"


def test_sampling_measures_the_paths_that_an_env_has(monkeypatch):
    monkeypatch.setattr(sampling, "SECONDS", 0.001)
    monkeypatch.setattr(sampling, "PATHS", ["sync", "native", "compiled", "workers"])
    rates = sampling.measure("Pendulum-v1", num_envs=2, repeats=1)
    assert rates.keys() == {"bare", "sync", "compiled", "workers"}


def test_scaling_counts_the_rollouts_bytes():
    result = scaling.measure("compiled", num_envs=4, num_steps=8, steps=64)
    observations, floats, flags = 9 * 4 * 16, 3 * 8 * 4 * 4, 3 * 8 * 4
    assert result["rollout"] == observations + floats + flags
    assert result["peak"] > result["beyond_imports"]


def test_ranks_reads_the_rate_of_a_run_under_torchrun():
    assert math.isfinite(ranks.steps_per_second(1, "ppo", "CartPole-v1", steps=64))


def test_defaults_evaluates_a_run():
    summary = defaults.summary_of("Pendulum-v1", total_timesteps=64, max_episode_steps=1)
    assert -16.3 < summary["eval_return"] < 0  # the range of one step's reward


def test_learning_prints_the_mean_of_its_seeds_and_draws_them(capsys):
    task = learning.Task("CartPole-v1", mark=500, steps=4096)
    run_dirs = [learning.train(task, "default", seed, Path("runs")) for seed in range(2)]
    learning.print_scores(task, run_dirs)
    mean = np.mean([learning.read_summary(run_dir)["eval_return"] for run_dir in run_dirs])
    printed = re.search(r"\| ([\d.]+) ±", capsys.readouterr().out)[1]
    assert float(printed) == pytest.approx(mean, abs=0.5)
    learning.draw([(task, run_dirs)], Path("curves.png"))
    assert Path("curves.png").exists()


def test_sac_compares_a_whole_process_with_a_million_steps_of_the_peer(capsys):
    race = sac.Race("Pendulum-v1", -150, steps=512)
    finish = sac.train(race, seed=0, episodes=1)
    assert -3260 < finish.eval_return < 0  # the range of an episode's return
    sac.print_race(race, [finish._replace(seconds=300), finish._replace(seconds=500)], 100)
    assert "| 400 | **25** |" in capsys.readouterr().out


def test_survival_prints_the_memory_at_each_milestone(capsys):
    survival.memory([2048, 4096])
    assert re.findall(r"(\S+) steps: [\d.]+ MiB", capsys.readouterr().out) == ["2,048", "4,096"]


def test_both_sides_of_the_returns_benchmark_compute_the_same():
    arrays = returns_engine.random_rollout(50, 8)
    expected = returns_engine.torch_loop_targets(arrays.as_tensors())
    for rollout in arrays, arrays.as_tensors():
        np.testing.assert_allclose(returns_engine.vecpg_targets(rollout), expected, atol=1e-5)
