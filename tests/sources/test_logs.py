"""Every kind of log gives what the same transitions give."""

from dataclasses import replace

import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pytest
from minari.data_collector import EpisodeBuffer
from stable_baselines3 import DQN, SAC, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.tasks.simulate import Simulator, as_frame
from sb3_obi import EpsilonGreedy, Evaluator, evaluate, exact_value, optimal_q_table, read_log
from sb3_obi.sources.logs import table_files, table_order
from tests.helpers import (
    LAKE,
    RUNS,
    STATED,
    Coin,
    Counter,
    Drift,
    Noise,
    assert_covers,
    assert_same,
    drift_data,
    fed,
    lake_data,
    small,
)

Q, DATA = optimal_q_table(LAKE), lake_data(3000)
FRAME = as_frame(DATA)
TEXT = FRAME.to_csv(index=False)
DRIFT = {"observation_space": Drift().observation_space, "action_space": Drift.action_space}


def assert_close(first, second):
    np.testing.assert_allclose([first.value, first.lower, first.upper], [second.value, second.lower, second.upper])


def from_text(tmp_path, text, **options):
    (tmp_path / "log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return evaluate(Q, tmp_path / "log.csv", **options)


@pytest.fixture(params=[500, 2**16])
def batch_rows(request, monkeypatch):
    for module in (table_order, table_files):
        monkeypatch.setattr(module, "BATCH_ROWS", request.param)


def test_frames_csv_and_parquet(tmp_path, batch_rows):
    FRAME.to_parquet(tmp_path / "log.parquet")
    expected = evaluate(Q, DATA)
    for estimate in (evaluate(Q, FRAME), evaluate(Q, str(tmp_path / "log.parquet")), from_text(tmp_path, TEXT)):
        assert_close(estimate, expected)
    assert evaluate(Q, FRAME, n_steps=1234).n_transitions == 1234


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.replace(",", ";"),
        TEXT.replace(",", ";").replace(".", ","),
        TEXT.replace(",", "\t"),
        TEXT.replace(",", ", "),
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.upper(),
        TEXT.title(),
        TEXT.replace("True", "1").replace("False", "0"),
        TEXT.replace("True", "1"),
        "\n" + TEXT.replace("\n", "\n\n,,,,,,,\n", 40) + "\n\n",
        "Exported log\n" + TEXT.replace("\n", ",\n"),
        FRAME.assign(ward="Süd").to_csv(),
    ],
    ids=range(12),
)
def test_csv_as_people_save_it(tmp_path, saved):
    assert_same(from_text(tmp_path, saved), from_text(tmp_path, TEXT))


def with_cell(column, text):
    frame = FRAME.astype(object)
    frame.loc[700, column] = text
    return frame.to_csv(index=False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_cell("reward", "n/a"), "row 702: reward is 'n/a'"),
        (with_cell("reward", ""), "row 702: reward is blank"),
        (with_cell("reward", "inf"), "row 702: rewards has NaN or infinity"),
        (with_cell("reward", "1,234"), "row 702: .* decimals or thousands"),
        (with_cell("reward", "0,5").replace('"', ""), "row 702: more fields"),
        (with_cell("observation", 16), "row 702: observations must lie between 0 and 15"),
        (with_cell("action", 1.5), "row 702: actions must hold whole numbers"),
        (with_cell("terminated", 2), "row 702: terminated must lie"),
        (with_cell("action_prob", -0.3), "row 702: action_prob must be above 0 and at most 1"),
        (with_cell("episode", ""), "row 702: episode is blank"),
        (with_cell("reward", "x").replace("x", '"', 2).replace('ne"t', "next"), "broken"),
        (TEXT[:-35], "row 3001"),
        (TEXT.replace("reward", "payoff"), "no column 'reward'.*columns="),
        (TEXT.replace("action_prob", "Reward"), "more than one column"),
        (FRAME.drop(columns=["episode", "terminated"]).to_csv(), "no column 'terminated'.*which episode a row is from"),
        (TEXT.splitlines()[0], "no rows"),
        ("", "empty"),
        (TEXT.encode("utf-16"), "UTF-8"),
        (with_cell("episode", "Süd").encode("cp1252"), "not text in UTF-8; .*encoding="),
    ],
    ids=range(19),
)
def test_broken_files_name_the_cause_and_the_row(tmp_path, text, message, batch_rows):
    with pytest.raises(ValueError, match=message):
        from_text(tmp_path, text)


def test_other_names_and_vectors(tmp_path):
    data, settings = drift_data(100, 0.5, 0), DRIFT | {"observation_space": gym.spaces.Box(-np.inf, np.inf, (2,))}
    here, there = (np.hstack([x, x**2]) for x in (data.observations, data.next_observations))
    frame = as_frame(replace(data, observations=list(here), next_observations=list(there)))
    expected = evaluate(Coin(0.6), replace(data, observations=here, next_observations=there), **settings)
    frame.to_parquet(tmp_path / "log.parquet")
    numbered = frame.drop(columns=["observation", "next_observation"]).assign(
        observation_1=here[:, 1],
        observation_0=here[:, 0],
        next_observation_0=there[:, 0],
        next_observation_1=there[:, 1],
    )
    for log in (frame, tmp_path / "log.parquet", numbered):
        assert_close(evaluate(Coin(0.6), log, **settings), expected)
    renamed = numbered.rename(columns={"observation_0": "x", "observation_1": "y", "reward": "Pay off"})
    assert_close(
        evaluate(Coin(0.6), renamed, columns={"observation": ["x", "y"], "reward": "pay_off"}, **settings), expected
    )


def test_next_observations_are_derived_within_episodes_only(batch_rows):
    whole = FRAME[FRAME.groupby("episode").terminated.transform("any")]
    derived = whole.drop(columns=["next_observation", "truncated"])
    by_time = derived.iloc[np.argsort(derived.groupby("episode").cumcount().to_numpy(), kind="stable")]
    two_levels = derived.assign(group=derived.episode // 2, episode=derived.episode % 2)
    for log in (derived, by_time, two_levels, derived.set_index("episode")):
        assert evaluate(Q, log).value == pytest.approx(evaluate(Q, whole).value)


@pytest.mark.slow
@pytest.mark.parametrize("gamma", [0.99, 1])
def test_derived_successors_do_not_bias_a_short_time_limit(gamma):
    env, policy = gym.make(LAKE, max_episode_steps=12), EpsilonGreedy(Q, 0.3)
    logs = (as_frame(Simulator(env).sample(policy.source.probabilities, 60_000, seed)) for seed in range(RUNS))
    settings = {"gamma": gamma, "horizon": 12, **STATED}
    estimates = (evaluate(policy, log.drop(columns="next_observation"), **settings) for log in logs)
    assert_covers(exact_value(env, policy, gamma), estimates, widest=0.1)


def test_unknown_successors_are_neither_invented_nor_counted_as_data():
    def log(seed, states):
        rewards = np.random.default_rng(seed).random(states.size) + states.ravel()
        return pd.DataFrame(
            {"observation": states.ravel(), "action": 0, "reward": rewards, "terminated": False}
        ).assign(episode=np.arange(states.size) // states.shape[1])

    stages = evaluate(np.ones((10, 1)), log(0, np.tile(np.arange(5), (200, 1))))
    assert not stages.bounded

    # From state 0, each step leads to either state with equal odds.
    paths = (np.random.default_rng(seed).integers(2, size=(1000, 3)) * [0, 1, 1] for seed in range(RUNS))
    assert_covers(0.5 + 0.9 / 0.1, (evaluate(np.ones((2, 1)), log(s, p), gamma=0.9) for s, p in enumerate(paths)))


@pytest.mark.parametrize(
    "log",
    [
        FRAME.drop(columns="next_observation")[::-1],
        FRAME.assign(terminated=FRAME.groupby("episode").terminated.transform("any")),
    ],
    ids=["newest first", "flag on every row"],
)
def test_rows_after_an_episodes_end_are_refused(log):
    with pytest.raises(ValueError, match=r"row \d+: the episode ends here"):
        evaluate(Q, log)


def test_rows_in_time_order_across_groups_are_gathered():
    by_time = FRAME.iloc[np.argsort(FRAME.groupby("episode").cumcount().to_numpy(), kind="stable")]
    assert evaluate(Q, by_time.rename(columns={"episode": "group"})).value == pytest.approx(evaluate(Q, FRAME).value)


@pytest.mark.slow
def test_one_dominant_group_is_not_many():
    def estimates():
        groups = np.append(np.zeros(1400, int), np.arange(600) % 19 + 1)
        for seed in range(RUNS):
            rng = np.random.default_rng(seed)
            columns = {"observation": 0, "action": 0, "terminated": True, "episode": np.arange(2000), "group": groups}
            yield evaluate(
                np.ones((1, 1)), pd.DataFrame(columns | {"reward": rng.normal(size=20)[groups] + rng.normal(size=2000)})
            )

    assert_covers(0, estimates())


def test_a_groups_episodes_count_once():
    whole = FRAME[FRAME.groupby("episode").terminated.transform("any")]
    copies = pd.concat([whole.assign(group=whole.episode.map("patient {}".format), episode=stay) for stay in range(9)])
    whole = whole.assign(group=whole.episode)
    alone, grouped = evaluate(Q, whole), evaluate(Q, copies)
    assert grouped.std_error == pytest.approx(alone.std_error, rel=0.2)
    assert grouped.bounded
    spaces = {"observation_space": gym.spaces.Discrete(16), "action_space": gym.spaces.Discrete(4)}
    logs = whole, copies, copies.drop(columns="group")
    as_logged = [evaluate("behavior", log, n_bootstrap=2000, **spaces).std_error for log in logs]
    assert as_logged == pytest.approx(as_logged[0] * np.array([1, 1, 1 / 3]), rel=0.1)


def test_a_group_is_the_same_in_every_log_that_is_read():
    spaces = gym.spaces.Discrete(1), gym.spaces.Discrete(1)
    rewards = np.random.default_rng(0).normal(size=200)
    visits = pd.DataFrame({"observation": 0, "action": 0, "reward": rewards, "group": range(200)})

    def std_error(*logs):
        batches = (batch for log in logs for batch in read_log(log, *spaces))
        return fed(Evaluator(*spaces, "behavior", n_bootstrap=1000), *batches).estimate().std_error

    assert std_error(visits, visits[::-1]) == pytest.approx(std_error(visits), rel=0.1)
    assert std_error(visits, visits.assign(group=range(200, 400))) == pytest.approx(std_error(visits) / 2**0.5, rel=0.1)


def test_vectors_are_sorted_in_parts_even_where_a_piece_is_all_blank(monkeypatch):
    data = drift_data(100, 0.5, 0)
    frame = as_frame(
        replace(data, observations=list(data.observations), next_observations=list(data.next_observations))
    )
    frame["step"] = frame.groupby("episode").cumcount()
    expected = evaluate("behavior", frame)
    is_last = ~frame.duplicated("episode", keep="last")
    frame["next_observation"] = frame.next_observation.where(is_last)
    monkeypatch.setattr(table_files, "BATCH_ROWS", 50)
    monkeypatch.setattr(table_order, "BATCH_BYTES", 200)
    monkeypatch.setattr(table_order, "_FEWEST_ROWS", 1)
    found = evaluate("behavior", frame.sort_values("step"))
    assert (found.value, found.n_transitions) == (pytest.approx(expected.value), expected.n_transitions)


@pytest.mark.parametrize("ids", ["episode", "group"])
def test_interleaved_episodes_are_never_cut_in_silence(ids):
    by_time = FRAME.iloc[np.argsort(FRAME.groupby("episode").cumcount().to_numpy(), kind="stable")]
    parts = [part.rename(columns={"episode": ids}) for part in (by_time[:1500], by_time[1500:])]
    if ids == "episode":
        assert evaluate(Q, parts).value == pytest.approx(evaluate(Q, FRAME).value)
    else:
        with pytest.raises(ValueError, match=r"row \d+: this episode began in the table before"):
            evaluate(Q, parts)


def test_missing_pairs_and_ties_are_listed():
    q = Q.copy()
    q[4] = 0.5
    estimate = evaluate(q, FRAME[~FRAME.episode.isin(FRAME.query("observation == 4 and action == 0").episode)])
    assert (estimate.missing_pairs[0].state, estimate.missing_pairs[0].action, estimate.missing_pairs[0].tie) == (
        4,
        0,
        True,
    )
    assert estimate.missing_pairs[0].weight == pytest.approx(estimate.diagnostics["unseen_mass"])
    assert "(4, 0, a tie)" in estimate.caveat
    assert "only a tie in 1 of the states it reaches: 4." in estimate.caveat
    assert evaluate(Q, lake_data(20_000)).missing_pairs == ()


@pytest.mark.parametrize("n_steps", [90, 500])
@pytest.mark.parametrize("algorithm", [DQN, SAC])
def test_a_replay_buffer_holds_the_envs_last_steps(algorithm, n_steps):
    env = DummyVecEnv([lambda: Counter(gym.spaces.Box(0, 4, (1,)) if algorithm is SAC else None)] * 2)
    model = algorithm("MlpPolicy", env, buffer_size=206, learning_starts=10**6, train_freq=1, **small()).learn(n_steps)
    (batch,) = read_log(model.replay_buffer, env.observation_space, env.action_space)
    for index, log in enumerate(env.get_attr("log")):
        own = batch[batch.env_indices == index]
        columns = (own.observations, own.actions, own.rewards, own.next_observations, own.terminated, own.truncated)
        for column, expected in zip(columns, zip(*log[-103:], strict=True), strict=True):
            np.testing.assert_allclose(column, np.array(expected), atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*optimized memory")
@pytest.mark.parametrize("shared", [False, True])
def test_a_wrapped_buffer_gives_a_value_from_true_starts(shared):
    options = {"optimize_memory_usage": shared, "replay_buffer_kwargs": {"handle_timeout_termination": not shared}}
    model = DQN("MlpPolicy", LAKE, buffer_size=5003, learning_starts=10**6, seed=0, **options).learn(7000)
    uniform = EpsilonGreedy(Q, 1)
    estimate = evaluate(uniform, model.replay_buffer, confidence_level=0.999)
    assert exact_value(LAKE, uniform) in estimate
    assert (estimate.n_transitions, estimate.width < 0.05, "timeouts" in estimate.caveat) == (
        5003 - shared,
        True,
        shared,
    )


def test_a_model_judged_on_its_own_buffer_is_known_to_have_learnt_from_it():
    model = DQN("MlpPolicy", Noise(), train_freq=4, learning_rate=0.01, seed=0).learn(3000)
    assert evaluate(model, model.replay_buffer, trained_on_data=False).lower > 0
    assert "Hold some episodes out" in evaluate(model, model.replay_buffer).note


def test_a_her_buffer_gives_the_real_goals():
    options = {"replay_buffer_class": HerReplayBuffer, "learning_starts": 10**6, "buffer_size": 1000}
    model = DQN("MultiInputPolicy", BitFlippingEnv(3), seed=0, **options).learn(900)
    assert -3 < evaluate("behavior", model.replay_buffer, gamma=1, horizon=3).value < -1


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["action_prob", "prob"])
@pytest.mark.parametrize("from_reset", [[], [1.0]])
def test_minari(name, from_reset, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    data = lake_data(800)
    episodes = [
        EpisodeBuffer(
            observations=np.append(rows.observation, rows.next_observation.iloc[-1]),
            actions=rows.action.to_numpy(),
            rewards=rows.reward.tolist(),
            terminations=rows.terminated.tolist(),
            truncations=rows.truncated.tolist(),
            infos={name: np.append(from_reset, rows.action_prob)},
        )
        for _, rows in as_frame(data).groupby("episode")
    ]
    dataset = minari.create_dataset_from_buffers("lake/test-v0", episodes, env=gym.make(LAKE))
    expected = data if name == "action_prob" else replace(data, behavior_log_probs=None)
    assert_close(
        evaluate(EpsilonGreedy(Q, 0.3), dataset, gamma=1),
        evaluate(EpsilonGreedy(Q, 0.3), expected, gamma=1, horizon=100),
    )
    outrun = minari.create_dataset_from_buffers("lake/short-v0", episodes, env=gym.make(LAKE, max_episode_steps=5))
    with pytest.raises(ValueError, match="states a time limit of 5 steps, but an episode has"):
        evaluate(Q, outrun, gamma=1)
