"""A worker plays a snapshot of the weights while training goes on."""

import sys
import time
from contextlib import suppress
from subprocess import PIPE

import gymnasium as gym
import numpy as np
import psutil
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_obi import EvalCallback, PolicyEvaluationCallback
from tests.helpers import Drift, Hook, assert_same, events, quick_ppo

pytestmark = pytest.mark.slow


def normalized(env="CartPole-v1"):
    return VecNormalize(make_vec_env(env, seed=0))


def workers():
    children = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    return {child for child in children if "popen_loky" in " ".join(child.cmdline())}


CALLBACKS = {
    "evaluations": lambda **given: EvalCallback(
        normalized(), eval_freq=200, deterministic=False, max_eval_episodes=20, verbose=0, **given
    ),
    "evaluations in an env of one's own": lambda **given: EvalCallback(
        VecNormalize(make_vec_env("CartPole-v1", wrapper_class=Own)), eval_freq=200, verbose=0, **given
    ),
    "reports": lambda **given: PolicyEvaluationCallback(
        "greedy", 200, seed=0, eval_env="auto", eval_steps=500, **given
    ),
    "reports in a named env": lambda **given: PolicyEvaluationCallback(
        log_freq=200, seed=0, eval_env="CartPole-v1", eval_steps=500, **given
    ),
}


class Own(gym.Wrapper):
    pass


def train(make, folder, *others, **keywords):
    callback = make(best_model_save_path=folder, **keywords)
    model = quick_ppo(normalized(), learning_rate=0.01, tensorboard_log=folder).learn(1024, [callback, *others])
    model.logger.close()
    board = events(folder)
    tags = [tag for tag in board.Tags()["scalars"] if tag.startswith(("eval/", "value/", "return/"))]
    logged = {tag: [(point.step, point.value) for point in board.Scalars(tag)] for tag in tags}
    best = PPO.load(folder / "best_model")
    weights = [each.policy.parameters_to_vector() for each in (model, best)]
    statistics = VecNormalize.load(folder / "best_model_vecnormalize.pkl", make_vec_env("CartPole-v1")).obs_rms.mean
    return callback.history, (logged, weights, best.num_timesteps, statistics)


@pytest.mark.filterwarnings("error:The background worker")
@pytest.mark.parametrize("make", CALLBACKS.values(), ids=CALLBACKS)
def test_everything_is_as_without_it(make, tmp_path):
    before, seen = workers(), []
    history, outputs = train(make, tmp_path / "here")
    late, late_outputs = train(
        make, tmp_path / "there", Hook(lambda t: t != 1000 or seen.extend(workers())), background=True
    )
    assert len(history) >= 5
    for pair in zip(history, late, strict=True):
        assert_same(*pair)
    np.testing.assert_equal(late_outputs, outputs)
    assert (len(set(seen) - before), workers()) == (1, before)


@pytest.mark.parametrize("name", ["evaluations", "reports"])
def test_training_goes_on_if_the_worker_dies(name, tmp_path):
    before = workers()
    kill = Hook(lambda timestep: timestep != 201 or [worker.kill() for worker in workers() - before])
    with pytest.warns(UserWarning, match="background worker failed"):
        outputs = train(CALLBACKS[name], tmp_path / "there", kill, background=True)[1]
    np.testing.assert_equal(outputs, train(CALLBACKS[name], tmp_path / "here")[1])
    assert workers() == before


@pytest.mark.parametrize("name", ["evaluations", "reports"])
def test_an_interruption_leaves_no_process(name):
    def interrupt(timestep):
        if timestep == 201:
            assert len(workers() - before) == 1
            raise KeyboardInterrupt

    before = workers()
    with pytest.raises(KeyboardInterrupt):
        quick_ppo(normalized()).learn(1024, [CALLBACKS[name](background=True), Hook(interrupt)])
    deadline = time.monotonic() + 20
    while workers() != before and time.monotonic() < deadline:
        time.sleep(0.1)
    assert workers() == before


def test_what_cannot_work_elsewhere_is_refused():
    env = make_vec_env(Drift)
    with pytest.raises(ValueError, match="cannot render"):
        EvalCallback(env, render=True, background=True)
    with pytest.raises(ValueError, match="must not be the training env"):
        quick_ppo(env).learn(1, EvalCallback(env, background=True))
    with pytest.raises(ValueError, match="event callback"):
        quick_ppo("CartPole-v1").learn(
            1, EveryNTimesteps(1, EvalCallback(make_vec_env("CartPole-v1"), background=True))
        )
    with pytest.raises(ValueError, match="ignores its seed"):
        quick_ppo("CartPole-v1").learn(
            1, EvalCallback(make_vec_env("CartPole-v1", wrapper_class=Days), background=True)
        )


class Days(gym.Wrapper):
    """It walks through a list of scenarios, whatever its seed."""

    day = 0

    def reset(self, **keywords):
        self.day += 1
        return self.env.reset(seed=self.day)


def test_a_trainer_that_is_killed_leaves_no_worker():
    code = """
import os, sys
from sb3_obi.callbacks.background import Background
background = Background()
background.workers.submit(os.getpid).result()
print(flush=True)
sys.stdin.read()
"""
    with psutil.Popen([sys.executable, "-c", code], stdin=PIPE, stdout=PIPE) as trainer:
        trainer.stdout.readline()
        (worker,) = (child for child in trainer.children() if "popen_loky" in " ".join(child.cmdline()))
        trainer.kill()
    deadline = time.monotonic() + 20
    with suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.1)
