"""The GPU's code paths. Tests marked `gpu` need one; the others run the same code without."""

import copy
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import ALGOS, freeze_probe_critic, randomised, trained, trainer, weights
from torch.overrides import TorchFunctionMode

import vecpg
from vecpg.algorithms import learner as learner_module
from vecpg.config.defaults import resolve
from vecpg.config.devices import best_device
from vecpg.config.traits import JobTraits
from vecpg.envs.adapters.autoreset import adapt
from vecpg.envs.builtin.tensor_cartpole import TensorCartPole
from vecpg.rollout.device_buffer import DeviceBuffer
from vecpg.rollout.samplers.device import DeviceSampler

gpu = pytest.mark.gpu
DEVICES = ["cpu", pytest.param("cuda", marks=gpu)]
TENSOR_MODES = ["SameStep", "NextStep"]


class Simulator(gym.Env):
    """The probe in Isaac Lab's manner: one `Env` with `num_envs`, whose tensors are reused."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012
    num_envs, max_episode_length = 2, 3
    single_action_space = Discrete(2)
    single_observation_space = gym.spaces.Dict(policy=Box(0, 9, (1,)))

    def __init__(self, device="cpu", gives_finals=True):
        self.count, self.extras = torch.zeros(2, 1, device=device), {}
        self.gives_finals = gives_finals

    def reset(self, seed=None, options=None):
        return {"policy": self.count.zero_()}, self.extras

    def step(self, actions):
        assert actions.device == self.count.device
        rewards = self.count.add_(1)[:, 0].clone()
        timed_out = rewards == 3
        if self.gives_finals and timed_out.any():  # and it stays there
            self.extras["final_obs"] = {"policy": self.count.clone()}
        self.extras["log"] = {"height": rewards.mean()}
        self.count[timed_out] = 0
        return {"policy": self.count}, rewards, timed_out & False, timed_out, self.extras


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("truncation", "last"), [("bootstrap", 39), ("last-value", 30)])
def test_the_probe_in_a_simulator(device, truncation, last):
    env = Simulator(device, gives_finals=truncation == "bootstrap")
    options = {"num_steps": 7, "gamma": 0.9, "hidden_sizes": [], "truncation": truncation}
    with trainer(env, eval_episodes=4, total_timesteps=14, **options) as run:
        freeze_probe_critic(run.policy)
        targets = run.learner.estimate(run.collector.collect()).targets
        assert targets.device.type == device
        np.testing.assert_allclose(targets[2::3].cpu(), last, rtol=1e-6)
        (report,) = run
    assert (report.episodic_return, report.infos, run.evaluation) == (6, {"log/height": 3}, 6)


def test_a_simulator_without_final_observations_is_told_its_options():
    with pytest.raises(vecpg.EnvError, match=r"compute_final_obs.*--truncation last-value"):
        trained(Simulator(gives_finals=False), total_timesteps=99)


def test_a_critics_group_is_kept_from_the_actor():
    class Grouped(Simulator):
        single_observation_space = gym.spaces.Dict(policy=Box(0, 9, (1,)), critic=Box(0, 9, (1,)))

    env = Grouped()
    env.reset = lambda seed: (dict.fromkeys(["policy", "critic"], env.count), {})
    with trainer(env) as run:
        assert run.policy.act({"policy": [0.0]}) == 0


def collected(policy, mode, device, options):
    """The same rollout in a buffer of arrays or, on a device, of tensors."""
    policy = copy.deepcopy(policy)
    envs = TensorCartPole(8, 12, device or "cpu", mode)
    envs._starts = lambda: torch.linspace(-0.1, 0.1, 32).reshape(4, 8).to(envs.device)
    learner = vecpg.Learner(policy, engine="torch", device=device or "cpu", **options)
    buffer = (
        DeviceBuffer(policy, 30, 8, device)
        if device
        else vecpg.RolloutBuffer.for_policy(policy, 30, 8)
    )
    noise = np.random.default_rng(0).random(buffer.actions.shape, np.float32)
    buffer.draw_noise = lambda rng: torch.as_tensor(buffer.actions).copy_(torch.from_numpy(noise))
    collector = vecpg.Collector(envs, learner.actor, buffer)
    return learner, collector.collect(), collector.episodes.take()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", TENSOR_MODES)
@pytest.mark.parametrize("kind", [{}, {"memory": "lstm"}, {"time_limit": 12}], ids=str)
def test_tensors_give_the_same_targets_and_update_as_arrays(device, mode, kind):
    policy = randomised(vecpg.Policy(Box(-9, 9, (4,)), Discrete(2), **kind))
    options = {"algo": "a2c", "critic_minibatches": 1, "memory_steps": 7}
    options |= {"truncation": "finite-horizon"} if "time_limit" in kind else {}
    results = []
    for buffer_device in (None, device):
        learner, buffer, episodes = collected(policy, mode, buffer_device, options)
        assert episodes.terminated and episodes.truncated
        targets = torch.as_tensor(learner.estimate(buffer).targets[buffer.valid]).cpu()
        losses = learner.update(buffer)
        if "memory" in kind:  # each draws other sequences to estimate the KL from
            losses = losses._replace(approx_kl=0)
        losses = [loss or 0 for loss in losses]
        shifts = learner.timeouts.overall() or ()
        results.append([targets, episodes[:5], losses, shifts, weights(learner.policy)])
    for arrays, tensors in zip(*results, strict=True):
        np.testing.assert_allclose(tensors, arrays, atol=3e-4, rtol=1e-4)


def test_the_tensor_env_moves_as_gymnasiums_does():
    envs, env = TensorCartPole(1, device="cpu"), gym.make("CartPole-v1").unwrapped
    env.reset()
    env.state = envs.reset(seed=0)[0][0].numpy().astype(float)
    ended = False
    while not ended:
        expected, _, ended, *_ = env.step(1)
        *_, terminated, _, infos = envs.step(torch.ones(1, dtype=int))
        np.testing.assert_allclose(infos["final_obs"][0], expected, atol=1e-5)
        assert terminated == ended


@pytest.mark.parametrize("device", DEVICES)
def test_the_tensor_env_is_learned(device):
    options = {"num_envs": 128, "total_timesteps": 100_000, "env_kwargs": {"device": device}}
    run = trained("vecpg/TensorCartPole-v0", eval_episodes=8, **options)
    assert (run.config.device, run.buffer.rewards.device.type) == (device, device)
    assert run.evaluation > 400


@pytest.mark.parametrize("mode", TENSOR_MODES)
@pytest.mark.parametrize(
    ("algo", "kind"),
    [*((algo, {}) for algo in ALGOS), ("ppo", {"memory": "gru"}), ("a2c", {"time_limit": 3})],
    ids=str,
)
def test_a_rollout_and_an_update_each_read_the_device_once(algo, kind, mode, monkeypatch):
    """Tensors on `meta` have no data, so the first read of one fails."""
    monkeypatch.setattr(learner_module, "checked_device", lambda _: "meta")
    policy = vecpg.Policy(Box(-9, 9, (4,)), Discrete(2), **kind)
    policy.observation_normaliser.moments[0] = policy.value_normaliser.moments[0] = 1
    options = {"truncation": "finite-horizon"} if "time_limit" in kind else {}
    learner = vecpg.Learner(policy, algo=algo, engine="torch", num_envs=4, num_steps=4, **options)
    buffer = DeviceBuffer(policy, 4, 4, "meta")
    sampler = DeviceSampler(adapt(TensorCartPole(4, 3, "meta", mode)), learner.actor, buffer, False)
    sampler.restart(0)
    with pytest.raises(NotImplementedError, match="meta") as raised:
        sampler.fill()
    assert [frame.name for frame in raised.traceback[-2:]] == ["fill", "read"]
    with pytest.raises(NotImplementedError, match="meta") as raised:
        learner.update(buffer)
    assert raised.traceback[-1].name == "finish_update"
    assert learner.gradient_steps == (10 if algo == "ppo" else 1)


def test_episodes_are_counted_without_a_second_read():
    reads = []

    class NotingReads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("cpu", "tolist", "item", "__bool__", "__int__", "__float__"):
                reads.append(function.__name__)
            return function(*args, **kwargs or {})

    options = {"env_kwargs": {"device": "cpu"}, "num_steps": 9, "max_episode_steps": 4}
    with trainer("vecpg/TensorCartPole-v0", **options) as run:
        with NotingReads():
            run.collector.collect()
        assert run.collector.episodes.take().mean_length == 4
    assert reads == ["cpu"]


@gpu
@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_moves_between_devices_and_workers_feed_a_gpu(first, second):
    run = trained("CartPole-v1", device=first, vectorization="workers", total_timesteps=30_000)
    assert np.array_equal(weights(vecpg.load(run.run_dir)), weights(run.policy))
    options = {"device": second, "total_timesteps": 120_000, "eval_episodes": 8}
    assert trained(None, resume=run.run_dir, **options).evaluation > 400


def test_a_run_from_a_gpu_goes_on_without_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    file = trained("CartPole-v1", engine="torch", total_timesteps=32).run_dir / "config.toml"
    stored = file.read_text().replace('"cpu"', '"cuda"').replace("graphs = false", "graphs = true")
    file.write_text(stored)
    assert trained(None, resume=file.parent, total_timesteps=64).summary["device"] == "cpu"


@pytest.mark.parametrize(
    ("options", "traits", "device", "reason"),
    [
        ({"algo": "ppo"}, JobTraits(1), "cpu", "small"),
        ({"hidden_sizes": [1024] * 3, "num_envs": 4096}, JobTraits(1), "cuda", "large minibatches"),
        ({"hidden_sizes": [1024] * 3, "num_envs": 4096}, JobTraits(0), "cpu", "no GPU"),
        ({}, JobTraits(1, images=True), "cuda", "convolutions"),
        ({}, JobTraits(1, env_device="cuda:0"), "cuda", "the env is there"),
    ],
)
def test_auto_follows_its_rule(options, traits, device, reason):
    config = resolve(options, traits)
    assert (config.device, config.engine) == (device, "torch" if device == "cuda" else "compiled")
    assert reason in best_device(replace(config, engine="auto"), traits)[1]
