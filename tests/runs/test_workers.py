"""Local processes, a real Dask cluster, and logs in many files."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from benchmarks.tasks.simulate import as_frame
from sb3_obi import (
    EpsilonGreedy,
    evaluate,
    evaluate_federated,
    evaluate_policies,
    exact_value,
    optimal_q_table,
    select_best,
)
from sb3_obi.cli.commands import main
from tests.helpers import LAKE, STATED, Coin, Drift, assert_all_hold, assert_same, lake_data, small

Q = optimal_q_table(LAKE)
BEHAVIOR = EpsilonGreedy(Q, 0.3)


class Backwards(Executor):
    """Runs each task twice, as a retry would, and the last one first."""

    def __init__(self):
        self.waiting, self.results = [], []

    def submit(self, function, *arguments):
        future = Future()
        self.waiting.append((future, lambda: [function(*arguments) for _ in range(2)][1]))
        future.result = lambda: self.run() or Future.result(future)
        return future

    def run(self):
        while self.waiting:
            future, task = self.waiting.pop()
            self.results.append(task())
            future.set_result(self.results[-1])


@pytest.fixture
def threads():
    with ThreadPoolExecutor(2) as executor:
        yield executor


@pytest.fixture(scope="module")
def dask():
    # Even without a dashboard each process serves health checks, and some versions do so on every interface.
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "worker_dashboard_address": "127.0.0.1:0"}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(processes=True, **options) as cluster, Client(cluster) as client:
        yield client.get_executor()


def lake_that(happens):
    """Calls ``happens`` at each 500th step, except in this process."""
    home = os.getpid()

    class Eventful(gym.Wrapper):
        count = 0

        def step(self, action):
            self.count += 1
            if self.count % 500 == 0 and os.getpid() != home:
                happens()
            return super().step(action)

    return lambda: Eventful(gym.make(LAKE))


def killing_one_worker(marker):
    def kill():
        with suppress(FileExistsError):
            marker.touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)

    return lake_that(kill)


def on_lake(env=LAKE, **keywords):
    return evaluate(Q, env, BEHAVIOR, 9000, **keywords)


@pytest.mark.slow
def test_episodes_are_the_same_on_any_workers(threads):
    policies = {"greedy": Q, "noisy": BEHAVIOR}
    places = {"executor": threads}, {"executor": Backwards()}, {"n_jobs": 2}
    first, *others = (evaluate_policies(policies, LAKE, n_episodes=150, gamma=1, **where) for where in places)
    for other in others:
        for name in policies:
            assert_same(first[name], other[name])
    here = evaluate(Q, LAKE, n_episodes=150, gamma=1)
    np.testing.assert_array_equal(first["greedy"].returns.values, here.returns.values)
    assert_all_hold(exact_value(LAKE, BEHAVIOR, 1), [first["noisy"]])


def test_so_are_those_of_select_best(threads, capsys):
    policies = {"best": Q, "worst": -Q}
    first, second, here = (
        select_best(policies, LAKE, progress_bar=True, executor=where) for where in (threads, Backwards(), None)
    )
    assert str(first) == str(second) == str(here)
    assert first.best == "best"
    assert "episode" in capsys.readouterr().err


def test_the_answer_depends_on_the_seed_alone(threads):
    first = on_lake(executor=threads)
    assert_same(first, on_lake(executor=Backwards()))
    assert first.value != on_lake(executor=threads, seed=1).value
    # Each of the four tasks finishes its last episode.
    assert 9000 < first.n_transitions < 9400


@pytest.mark.slow
@pytest.mark.parametrize("where", ["n_jobs", "dask"])
def test_killing_a_worker_changes_nothing(where, dask, threads, tmp_path):
    keywords = {"n_jobs": 2} if where == "n_jobs" else {"executor": dask}
    estimate = on_lake(killing_one_worker(tmp_path / "killed"), **keywords)
    assert (tmp_path / "killed").exists()
    assert_same(estimate, on_lake(lake_that(print), executor=threads))


@pytest.mark.slow
def test_an_envs_error_reaches_the_caller(dask):
    class Awkward(Exception):
        def __init__(self, valve, pressure):
            super().__init__(f"valve {valve} burst at {pressure}")

    def burst():
        raise Awkward(3, 9.5)

    with pytest.raises(ZeroDivisionError, match="division by zero"):
        on_lake(lake_that(lambda: 1 / 0), executor=dask)
    with pytest.raises(RuntimeError, match=r"Awkward: valve 3 burst at 9\.5"):
        on_lake(lake_that(burst), executor=dask)


def test_federated_clients_give_the_same_answer_on_a_cluster(dask, tmp_path):
    as_frame(lake_data(6000)).to_csv(tmp_path / "site.csv", index=False)
    job = {"target": Q, "clients": [LAKE, tmp_path / "site.csv"], "behavior": {0: BEHAVIOR}, "n_rounds": 25}
    here = evaluate_federated(**job)
    for executor in (dask, Backwards()):
        np.testing.assert_array_equal(evaluate_federated(**job, executor=executor).fit.deviations, here.fit.deviations)


SCRIPT = """
import pathlib, sys, time, os, gymnasium as gym, sb3_obi
MAIN = os.getpid()
class Stuck(gym.Wrapper):
    def step(self, action):
        if os.getpid() == MAIN:
            return self.env.step(action)
        pathlib.Path(sys.argv[1], str(os.getpid())).touch()
        time.sleep(600)
sb3_obi.evaluate(sb3_obi.optimal_q_table(sys.argv[2]), Stuck(gym.make(sys.argv[2])), n_jobs=2)
"""


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_behind(tmp_path):
    """The script has no ``__main__`` guard, and its env exists nowhere else."""
    command = [sys.executable, "-c", f"import signal; signal.signal(2, signal.default_int_handler){SCRIPT}"]
    with subprocess.Popen([*command, tmp_path, LAKE], stderr=subprocess.PIPE, start_new_session=True) as process:
        while len(list(tmp_path.iterdir())) < 2 and process.poll() is None:
            time.sleep(0.1)
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=60)[1].count(b"KeyboardInterrupt") == 1
    assert len(children) >= 2
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=1)[1])


def test_unpickling_a_task_imports_nothing_slow():
    """Dask unpickles it in the thread that sends the worker's heartbeats, and restarts a worker that falls silent."""
    sent = []

    class Recording(Backwards):
        def submit(self, *task):
            sent.append(pickle.dumps(task))
            return super().submit(*task)

    evaluate(Q, LAKE, n_steps=100, executor=Recording())
    script = "import pickle, sys; pickle.load(sys.stdin.buffer); assert not {'torch', 'numba'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], input=sent[0], check=True)


def test_a_model_goes_without_its_env_and_data(threads):
    env = VecNormalize(VecFrameStack(make_vec_env("CartPole-v1", 2), 2))
    model = DQN("MlpPolicy", env, learning_starts=10**6, seed=0, **small()).learn(400)
    model.replay_buffer.lock = env.lock = threading.Lock()
    shared, single = (evaluate(model, env, n_steps=3000, executor=executor) for executor in (threads, None))
    assert abs(shared.value - single.value) < 4 * np.hypot(shared.std_error, single.std_error)
    assert model.get_env() is env


def test_policies_take_turns_over_tasks(threads):
    policies = {"greedy": Q, "loose": BEHAVIOR, "untrained": PPO("MlpPolicy", LAKE, seed=0, **small())}
    estimates = evaluate_policies(policies, LAKE, n_steps=15_000, executor=threads, confidence_level=0.999)
    assert all(exact_value(LAKE, policy) in estimates[name] for name, policy in policies.items())
    assert all(estimate.width < 0.5 for estimate in estimates.values())


@pytest.mark.slow
def test_tasks_cover_on_box_observations(threads):
    def estimate(seed):
        return evaluate(Coin(0.55), Drift, Coin(), 4200, seed, gamma=0.9, horizon=50, executor=threads)

    assert_all_hold(Drift.value(0.55, 0.9), map(estimate, range(15)))


@pytest.mark.slow
def test_precision_stops_between_tasks(threads):
    first, second = (evaluate(Q, LAKE, precision=0.06, executor=e, n_steps=70_000) for e in (threads, threads))
    assert_same(first, second)
    assert first.width <= 0.12
    assert first.n_transitions < 35_000


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"n_jobs": 0}, "n_jobs must be at least 1"),
        ({"n_jobs": 2, "executor": Backwards()}, "not both"),
        ({"executor": "dask"}, "get_executor"),
        ({"n_jobs": 2, "interval": "random_scaling"}, "cannot be split up"),
        ({"n_jobs": 2, "features": partial(lambda lock, x: np.eye(16)[x], threading.Lock())}, "must be picklable"),
    ],
    ids=range(5),
)
def test_bad_requests_are_refused(keywords, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        on_lake(**keywords)


def in_files(frame, folder, n_files):
    paths = [folder / f"{number}.csv" for number in range(n_files)]
    for path, rows in zip(paths, np.array_split(np.arange(len(frame)), n_files), strict=True):
        frame.iloc[rows].to_csv(path, index=False)
    return paths


@pytest.mark.parametrize("n_files", [3, 40])
@pytest.mark.parametrize("dropped", [[], ["episode"]])
def test_a_log_cut_anywhere_into_files_is_the_same_log(n_files, dropped, tmp_path, threads):
    frame = as_frame(lake_data(30_000)).drop(columns=dropped)
    paths, whole = in_files(frame, tmp_path, n_files), evaluate(Q, frame, **STATED)
    # An episode that is cut in two loses its past, which the bare counts do not need.
    assert evaluate(Q, paths).value == pytest.approx(evaluate(Q, frame).value, abs=0.1 * whole.std_error)
    parts = evaluate(Q, paths, **STATED)
    assert (parts.value, parts.n_transitions) == (pytest.approx(whole.value), 30_000)
    assert parts.width == pytest.approx(whole.width, rel=0.25)
    assert_same(parts, evaluate(Q, paths, executor=threads, **STATED))


def test_a_group_keeps_its_weight_across_files():
    frame = as_frame(lake_data(10_000))
    frame = frame[frame.episode < frame.episode.max()].assign(group=lambda f: "patient " + f.episode.astype(str))
    once, twice = (evaluate(Q, [frame.copy() for _ in range(n)], n_bootstrap=1000) for n in (1, 2))
    assert twice.std_error == pytest.approx(once.std_error, rel=0.05)


def test_interleaved_episodes_that_span_files_are_read_whole(tmp_path):
    envs = [
        as_frame(lake_data(1000, seed=seed)).assign(episode=lambda f, s=seed: f.episode * 4 + s) for seed in range(4)
    ]
    log = pd.concat(envs).sort_index(kind="stable")
    assert_same(evaluate(Q, in_files(log, tmp_path, 2)), evaluate(Q, log))


def test_the_command_line_takes_several_logs(tmp_path, capsys):
    first, second = map(str, in_files(as_frame(lake_data(4000)), tmp_path, 2))
    np.save(tmp_path / "q.npy", Q)
    assert main(["evaluate", str(tmp_path / "q.npy"), "--log", first, "--log", second]) == 0
    assert "4,000 transitions" in capsys.readouterr().out
    assert main(["evaluate", str(tmp_path / "q.npy"), "--log", first, "--log", first]) == 1
    assert "none twice" in capsys.readouterr().err


def test_the_cluster_listens_on_loopback_alone(dask):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    running = [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]
    assert {c.laddr.ip for p in running for c in p.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
