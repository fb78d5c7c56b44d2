"""The report of how far the inexact treatments of timeouts would move the targets."""

import numpy as np
import pytest
from helpers import randomised, trained, trainer
from toy_envs import probe

import vecpg
from vecpg.runs.folder import read_metrics, read_summary


@pytest.mark.parametrize(
    "options", [{"algo": "ppo", "gae_lambda": 0.8}, {"vectorization": "native"}]
)
def test_the_timeout_report_equals_what_the_other_treatments_compute(options):
    with trainer(
        "CartPole-v1", max_episode_steps=14, num_steps=40, norm_obs=False, **options
    ) as run:
        randomised(run.policy)
        buffer, shared = (
            run.collector.collect(),
            {"algo": run.config.algo, "gae_lambda": run.config.gae_lambda},
        )
        exact, expected = run.learner.estimate(buffer), []
        for treatment in ("terminal", "last-value"):
            other = vecpg.Learner(run.policy, truncation=treatment, **shared).estimate(buffer)
            moved = (other.targets - exact.targets)[buffer.valid]
            expected.append(np.sqrt(np.mean(moved**2)) / exact.advantages[buffer.valid].std())
        run.learner.update(buffer)
    assert buffer.terminated.any() and min(expected) > 0
    assert run.learner.timeouts.overall() == pytest.approx(expected, rel=1e-3)


def test_a_run_logs_and_prints_its_timeouts(capsys):
    run = trained(probe, total_timesteps=9000, truncation="terminal", quiet=False)
    figures = read_summary(run.run_dir)["timeouts"]
    assert figures["share"] == read_metrics(run.run_dir)[-1]["timeouts/share"] == 1
    assert (
        f"terminal would move the targets by {figures['terminal_shift']:.2f}"
        in capsys.readouterr().out
    )
    never = trained(lambda: probe(ends_at=2), total_timesteps=100).summary["timeouts"]
    assert never == {"share": 0, "terminal_shift": 0, "last_value_shift": 0}
