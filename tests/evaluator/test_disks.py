"""Full disks, killed processes and a read-only install."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from stable_baselines3 import PPO

import sb3_obi
from sb3_obi import Evaluator, PolicyEvaluationCallback, evaluate, optimal_q_table
from tests.helpers import LAKE, Coin, assert_same, fed, lake_data, lake_evaluator, small


@contextmanager
def disk_full_after(n_bytes):
    """Any write past this place in a file fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_loses_no_earlier_save(tmp_path):
    evaluator = fed(lake_evaluator(), lake_data(3000))
    evaluator.save(tmp_path / "file")
    before = evaluator.estimate()
    with disk_full_after(2000), pytest.raises(OSError, match="too large"):
        fed(evaluator, lake_data(3000, seed=1)).save(tmp_path / "file")
    assert_same(Evaluator.load(tmp_path / "file").estimate(), before)
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_stops_neither_training_nor_evaluate(tmp_path):
    callback = PolicyEvaluationCallback(log_freq=256, best_model_save_path=tmp_path / "best", seed=0)
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=256, n_epochs=1, seed=0, **small()).learn(256, callback=callback)
    kept, expected = (tmp_path / "best/best_model.zip").read_bytes(), evaluate(Coin(), "CartPole-v1", n_steps=9000)
    model.tensorboard_log = str(tmp_path)
    with disk_full_after(1500), pytest.warns(UserWarning, match="could not be written"):
        model.learn(4096, callback=callback, log_interval=None)
    assert callback.history[-1].timestep == 4096
    assert (tmp_path / "best/best_model.zip").read_bytes() == kept
    with disk_full_after(1500), pytest.warns(UserWarning, match="could not be written"):
        estimate = evaluate(Coin(), "CartPole-v1", n_steps=9000, tensorboard_log=tmp_path / "alone")
    assert_same(estimate, expected)


@pytest.mark.slow
def test_a_kill_in_mid_save_loses_no_earlier_save(tmp_path):
    evaluator = fed(lake_evaluator(), lake_data(3000))
    evaluator.save(tmp_path / "file")
    script = (
        "import resource, signal, sys, sb3_obi; evaluator = sb3_obi.Evaluator.load(sys.argv[1]);"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)); evaluator.save(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "file"]).returncode == -signal.SIGXFSZ
    assert sorted(file.stat().st_size == 4000 for file in tmp_path.iterdir()) == [False, True]
    assert_same(Evaluator.load(tmp_path / "file").estimate(), evaluator.estimate())


@pytest.mark.slow
@pytest.mark.parametrize("has_home", [True, False])
def test_a_read_only_install_works(has_home, tmp_path):
    """A file stands where each cache folder would go, since permissions would not stop the superuser."""
    package = shutil.copytree(Path(sb3_obi.__file__).parent, tmp_path / "sb3_obi", ignore=lambda *_: ["__pycache__"])
    for module in package.rglob("__init__.py"):
        module.with_name("__pycache__").touch()
    (tmp_path / "cache").mkdir() if has_home else (tmp_path / "cache").touch()
    script = f"import sb3_obi; print(sb3_obi.__file__, sb3_obi.q_learning({LAKE!r}).max())"
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    location, best = result.stdout.split()
    assert Path(location).parent == package
    assert float(best) == pytest.approx(optimal_q_table(LAKE).max(), abs=0.05)
    assert any(tmp_path.rglob("*.nbc")) == has_home
