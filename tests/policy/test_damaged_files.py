"""A damaged file of a run either still works, or is refused with a clear error."""

import json
import shutil
import tempfile
import tracemalloc
import zipfile
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import examples, files_in, train, trainer
from hypothesis import given
from hypothesis import strategies as st

import vecpg


class Varied(gym.Env):
    """It has every kind of space, so that its files have every kind of field."""

    observation_space = Dict(a=Box(0, 1, (2,), np.float64), b=Tuple([Discrete(3), MultiBinary(2)]))
    action_space = Dict(gear=MultiDiscrete([2, 3]), push=Box(-1, 1, (1,)))

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), action["push"][0], False, False, {"cost": 1}


@pytest.fixture(scope="module")
def intact_run(tmp_path_factory):
    options = {"num_envs": 2, "num_steps": 4, "total_timesteps": 16, "max_episode_steps": 3}
    options |= {"hidden_sizes": [4], "eval_every": 8, "eval_episodes": 1}
    run = trainer(Varied, run_dir=tmp_path_factory.mktemp("intact") / "run", **options)
    for _ in run:
        run.envs.set_attr("level", 2)
    return run.run_dir


def read(file):
    arrays = dict(np.load(file))
    return json.loads(str(arrays.pop("description"))), arrays


def write(file, description, arrays):
    np.savez(file, description=json.dumps(description), **arrays)


def copy_and_edit(run, name, edit):
    shutil.copytree(run, "run")
    description, arrays = read(f"run/{name}")
    edit(description, arrays)
    write(f"run/{name}", description, arrays)


def change_array(name, change):
    return lambda _, arrays: arrays.update({name: change(arrays[name])})


def change_settings(**settings):
    return lambda description, _: description["settings"].update(settings)


@pytest.mark.parametrize(
    "edit",
    [
        change_array("actor.layers.0.weight", lambda weights: weights * np.nan),
        change_array("critic.layers.1.bias", lambda bias: bias + np.inf),
        change_array("actor.log_std", lambda log_std: log_std.astype(str)),
        change_array("observation_normaliser.numbers", lambda numbers: -numbers),
        change_array("value_normaliser.moments", lambda moments: -moments),
        change_array("observation_space/1/0/n", lambda _: np.array(10**11)),
        change_array("observation_space/1/1/n", lambda _: np.array([10**6, 10**6])),
        change_array("action_space/0/nvec", lambda _: np.array([2**62, 2**62])),
        change_settings(hidden_sizes=[16000, 16000]),
        change_settings(critic_hidden_sizes=[16000, 16000]),
        change_settings(memory="lstm", memory_size=8000),
        change_settings(activation=7),
        change_settings(seed=1),
        lambda description, _: description.update(format_version="2"),
        lambda description, _: description.update(own_modules=None),
    ],
)
def test_a_damaged_policy_is_refused_before_anything_large_is_built(intact_run, edit):
    copy_and_edit(intact_run, "policy.npz", edit)
    tracemalloc.start()
    try:
        with pytest.raises(vecpg.InputError, match="damaged") as raised:
            vecpg.load("run")
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
    assert "does not fit this network" not in str(raised.value)  # which is found after building


def test_a_zip_bomb_is_refused(intact_run):
    shutil.copy(intact_run / "policy.npz", "policy.npz")
    with zipfile.ZipFile("policy.npz", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("padding.npy", bytes(10**8))
    with pytest.raises(vecpg.InputError, match=r"damaged.*its size"):
        vecpg.load("policy.npz")


@pytest.mark.parametrize(
    "edit",
    [
        change_array("adam/mean/actor.layers.0.weight", lambda mean: mean.ravel()[:1]),
        change_array("adam/square/actor.log_std", lambda square: -1 - square),
        change_array("adam/steps/actor.log_std", lambda _: np.array(np.nan)),
        lambda _, arrays: arrays.pop("adam/steps/actor.log_std"),
        lambda description, _: description.update(log_size=-1),
        lambda description, _: description["run"]["report"].update(steps="16"),
        lambda description, _: description["run"]["collector"].update(noise=[{}]),
        lambda description, _: description["run"]["collector"].update(episodes=[[1e30] * 5, {}]),
        lambda description, _: description["learner"].update(seconds={}),
    ],
)
def test_a_damaged_checkpoint_is_refused(intact_run, edit):
    copy_and_edit(intact_run, "checkpoint.npz", edit)
    before = files_in("run")
    with pytest.raises(vecpg.InputError, match="damaged"):
        trainer(Varied, resume="run", eval_episodes=1)
    assert files_in("run") == before


JSON = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 2, 0.5, 10**4, 10**30, 1e308, np.nan, "", "Box", "gru"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "kind"]), inner)
    ),
    max_leaves=3,
)
ARRAY_EDITS = [
    np.ravel,
    np.transpose,
    np.zeros_like,
    lambda array: array[None],
    lambda array: np.ravel(array)[:0],
    lambda array: 0 - array,
    lambda array: array * np.nan,
    lambda array: array + 1e300,
    lambda array: np.full_like(array, 10**9),
    *(
        lambda array, kind=kind: array.astype(kind)
        for kind in ["?", "i8", "u1", "f2", ">f4", "F", "U3"]
    ),
]


def places_in(tree):
    """Each (container, key) in a JSON tree."""
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places_in(tree[key])


def damage_json(data, tree):
    places = list(places_in(tree))
    holder, key = places[data.draw(st.integers(0, len(places) - 1))]
    holder[key] = data.draw(JSON)
    if data.draw(st.integers(0, 4)) == 4:
        del holder[key]


def damage(data, file):
    kind = data.draw(st.sampled_from(["fields", "fields", "arrays", "bytes"]))
    if kind == "bytes":
        content = bytearray(file.read_bytes())
        place = data.draw(st.integers(0, len(content) - 1))
        length = data.draw(st.sampled_from([1, 8, 10**6]))
        content[place : place + length] = data.draw(st.binary(max_size=8))
        file.write_bytes(content)
    elif file.suffix != ".npz":
        text = file.read_text()
        tree = json.loads(text.splitlines()[0] if file.suffix == ".jsonl" else text)
        damage_json(data, tree)
        file.write_text(json.dumps(tree) + "\n")
    else:
        description, arrays = read(file)
        if kind == "fields":
            damage_json(data, description)
        else:
            name = data.draw(st.sampled_from(sorted(arrays)))
            arrays[name] = data.draw(st.sampled_from(ARRAY_EDITS))(arrays[name])
        write(file, description, arrays)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["policy.npz", "checkpoint.npz", "best_policy.npz", "summary.json", "metrics.jsonl"]
)
@examples(40)
@given(data=st.data())
def test_a_run_with_a_randomly_damaged_file_works_or_is_refused(intact_run, name, data):
    with tempfile.TemporaryDirectory() as folder:
        run = Path(shutil.copytree(intact_run, Path(folder, "run")))
        damage(data, run / name)
        if name == "policy.npz":
            with suppress(vecpg.InputError):
                policy = vecpg.load(run)
                observation, _ = Varied().reset(seed=0)
                mask = np.ones(policy.action_codec.num_logits)
                assert policy.act(observation, mask=mask, steps_left=1) in policy.action_space
            with suppress(vecpg.InputError, vecpg.DivergenceError):
                train(Varied, init_from=run, total_timesteps=1, run_dir=Path(folder, "new"))
        try:
            _header, row, _note = str(vecpg.plot(run)).splitlines()
        except vecpg.InputError:
            assert name in ("summary.json", "metrics.jsonl")  # a plot needs no other file
        else:
            assert "a2c" in row
        before = files_in(run)
        try:
            train(Varied, resume=run, total_timesteps=24, eval_episodes=1)
        except vecpg.InputError:
            assert files_in(run) == before
        except vecpg.DivergenceError:  # finite weights can still be absurd
            assert name == "checkpoint.npz"
        else:
            assert json.loads((run / "summary.json").read_text())["steps"] >= 16
