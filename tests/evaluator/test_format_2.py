"""Files that release 0.2 wrote, with the numbers that it gave. They are never to be written again."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import PPO

from sb3_obi import Evaluator, PolicyEvaluationCallback
from tests.helpers import LAKE, STATED, Coin, assert_saves_again, small

FOLDER = Path(__file__).parents[1] / "fixtures/format_2"
NUMBERS = json.loads((FOLDER / "numbers.json").read_text())
CALLBACKS = [name for name in NUMBERS if name.startswith("callback")]


def opened(name, file=None):
    target = Coin(0.55) if name.startswith(("box", "nested")) else None
    return Evaluator.load(file or FOLDER / f"{name}.obi", target, np.tanh if name == "box_fixed_point" else None)


@pytest.mark.parametrize("name", sorted(NUMBERS.keys() - {*CALLBACKS, "empty"}))
def test_an_evaluator_keeps_its_data_and_saves_again(name, tmp_path):
    evaluator = opened(name)
    assert_saves_again(evaluator, tmp_path / "again", partial(opened, name))
    # Release 0.2 took both on trust.
    evaluator.assume(**STATED)
    for estimate, old in zip(evaluator.estimates().values(), NUMBERS[name], strict=True):
        assert (estimate.target, estimate.n_transitions) == (old["target"], old["n_transitions"])
        np.testing.assert_allclose(
            [estimate.value, estimate.lower, estimate.upper], [old["value"], old["lower"], old["upper"]], rtol=1e-6
        )


def test_an_empty_evaluator():
    assert opened("empty").estimate().note == "No data yet."


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callbacks_histories_are_whole(name, tmp_path):
    PolicyEvaluationCallback.load(FOLDER / f"{name}.obi").save(tmp_path / "again")
    callback = PolicyEvaluationCallback.load(tmp_path / "again")
    estimates = [*callback.history, *callback.return_history]
    found = [{key: getattr(e, key) for key in old} for e, old in zip(estimates, NUMBERS[name], strict=True)]
    np.testing.assert_equal(found, NUMBERS[name])


@pytest.mark.filterwarnings("error:Evaluation stopped")
@pytest.mark.parametrize(("name", "env_id"), [("callback_lake", LAKE), ("callback_box", "CartPole-v1")])
def test_a_callback_carries_on(name, env_id):
    callback = PolicyEvaluationCallback.load(FOLDER / f"{name}.obi")
    n_before = callback.history[-1].n_transitions
    PPO("MlpPolicy", env_id, n_steps=256, n_epochs=1, seed=0, **small()).learn(256, callback=callback)
    assert callback.evaluator.n_transitions == n_before + 256
    assert callback.history[-1].bounded
