"""Several seeds still train once autograd has started threads, which a fork cannot use."""

from pathlib import Path

from helpers import python

from vecpg.runs.folder import read_summary

SCRIPT = """
import torch, vecpg

torch.export.export(torch.nn.Linear(2, 2), (torch.zeros(2),))
torch.ones(1, requires_grad=True).sum().backward()
options = dict(total_timesteps=256, engine="torch", eval_episodes=1, quiet=True, curves=False)
vecpg.train("CartPole-v1", num_seeds=2, run_dir="run", **options)
"""


def test_seeds_train_after_an_export_and_a_backward_pass():
    result = python("-c", SCRIPT)
    assert result.returncode == 0, result.stderr
    assert read_summary(Path("run"))["steps"] >= 2 * 256
