"""Turn the header of a file of format 1 into that of format 2.

Format 1 named classes and attributes. Most carry over. Its estimators for episodes are gone: where the file holds every
transition they are scored afresh, and otherwise the old sums enter the life table as one-step episodes that pay the old
estimate, with its bootstrap noise and its allowances for bias.
"""

import math
from typing import Any

import numpy as np
from scipy import sparse

from sb3_obi.common.arrays import Array
from sb3_obi.core.settings import MAX_HORIZON
from sb3_obi.estimators.counts.table import Counts
from sb3_obi.estimators.scores import life_table as lt
from sb3_obi.evaluator.saving import format_2, format_3
from sb3_obi.evaluator.saving.schema import Field, Scope
from sb3_obi.evaluator.saving.sums_3 import COUNTS, EXTRAS, MATRIX_GAIN, STARTS, integers, reals
from sb3_obi.lsa.systems import SparseSystem
from sb3_obi.lsa.weights import Weights

Node = dict[str, Any]

_TYPES = {
    "Discrete": "discrete", "MultiDiscrete": "multi-discrete", "MultiBinary": "multi-binary", "Box": "box",
    "Dict": "dict", "Tuple": "tuple", "Polynomial": "polynomial", "Constant": "constant", "TabularPolicy": "table",
    "EpsilonGreedy": "epsilon-greedy", "LoggedBehavior": "behavior", "Optimal": "optimal", "MatrixGain": "matrix",
    "ScalarGain": "scalar", "FixedPointLearner": "fixed point", "Unbounded": "unbounded", "Remark": "remark",
    "Pad": "pad", "Include": "include", "Cover": "cover", "Reach": "difference",
}  # fmt: skip
_NO_AGES = {"by_age": {"array": np.zeros((0, 3))}}


def upgraded(state: Any, kind: str, scope: Scope) -> Node:
    """:param scope: For reading what must be worked out, apart from the later pass over the result"""
    state = _untagged(state, scope)
    evaluator = state if kind == "Evaluator" else state["evaluator"]
    evaluator["settings"] |= {"time_limit": None, "metric": "reward", "estimator": "auto", "return_range": None}
    evaluator["settings"] |= format_2.NEW_SETTINGS
    evaluator["memory"]["model"] = {"learned": None}
    if kind != "Evaluator":
        state |= {"returns": None, "recent": [], "return_history": [], "best_mean_reward": -math.inf}
        state["arguments"]["episode_return"] = True
    if " at 0x" in (state.get("task") or ""):
        state["task"] = None
    for name, field in format_3.HEAD.items():
        field.check(evaluator[name], scope)
    _Upgrade(evaluator["memory"], scope).run()
    return dict(state)


def _untagged(value: Any, scope: Scope) -> Any:
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag in ("array", "tensor"):
        return {"array": int(content)}
    if tag in ("list", "tuple"):
        return [_untagged(item, scope) for item in content]
    if tag == "dict":
        return {key: _untagged(item, scope) for key, item in content}
    fields: Node = _untagged(content, scope) | {"type": _TYPES.get(tag, tag)}
    if tag == "FixedPointLearner":
        fields["policy_state"] = dict(content["dict"])["memory"]
    if tag == "MultiBinary":
        fields["n"] = dict(content["dict"])["n"]
    if tag == "Estimate":
        fields["is_difference"] = any(guard["type"] == "difference" for guard in fields["fit"]["guards"])
        fields |= {"metric": "reward", "returns": None}
    if tag == "Steps":
        (n_rows,), _ = scope.archive.claim(fields["terminated"]["array"])
        fields["timed_out"] = {"array": np.broadcast_to(False, n_rows)}
    if tag == "Fit":
        guards = [each for guard in fields["guards"] for each in _guards(guard, scope)]
        fields |= {"guards": guards, "estimator": "", "assumption": None, "runner_up": None}
    return fields


def _guards(guard: Node, scope: Scope) -> list[Node]:
    if guard["type"] != "RareOutcomes":
        return [guard]
    common = {"type": "rare outcome", "value": guard["value"], "note": guard["note"]}
    # An outcome could strike only once among its repeats; that is folded in at the usual level.
    return [
        common
        | {"n_chances": n, "loss": loss, "gain": gain, "exposure": exposure / (1 + repeats * (1 - 0.025 ** (1 / n)))}
        for n, exposure, repeats, loss, gain in reals(None, 5, most=8).check(guard["sources"], scope)().tolist()
    ]


def _held(array: Any) -> Node:
    return {"array": np.asarray(array, np.float64)}


class _Upgrade:
    def __init__(self, memory: Node, scope: Scope) -> None:
        self.memory, self.scope = memory, scope
        self.settings = scope.known["settings"]
        self.weights: Weights = scope.known["weights"]

    def read(self, field: Field, data: Any) -> Any:
        # What is read here is read again from the result.
        self.scope.archive.claimed.clear()
        return field.check(data, self.scope)()

    def run(self) -> None:
        memory, window = self.memory, self.memory["window"]
        n_stored = len(window["chunks"]) * window["chunk_length"] + window["n_pending"]
        episodes = memory["episodes"]
        all_stored = not memory["merged"] and n_stored == episodes["n_steps"] - episodes["endings"]["n_left_out"]
        episodes["n_blocks_forgotten"] = 0
        by_kind = self.read(integers(3, None, most=MAX_HORIZON + 1), episodes["endings"]["by_kind"])
        episodes["endings"] |= {
            "from_a_file": False,
            "has_reset_rows": False,
            "remarks": [],
            "by_kind": {"array": np.pad(by_kind, ((0, 1), (0, 0)))},
            "oldest": by_kind.shape[1] - 1,
            "by_env": {"sums": _held(np.zeros((0, 3)))},
        }
        memory |= {"n_forgotten": 0, "unscored": [], "evidence": self.evidence()}
        for name, learners in memory["learners"].items():
            weighted = learners.pop("weighted", None)
            stamp = memory["first_stamps"][name]
            for learner in learners.values():
                self.fill_in(learner)
            if weighted and not all_stored:
                learners["scores"] = _stream(weighted["stamp"], self.from_weighted(weighted))
            elif weighted or (memory["counts"] and self.settings.estimand == "value"):
                sums = memory["weighted_counts"].get(name)
                learners["scores"] = _stream(stamp, self.from_weighted_counts(sums) if sums else [])
                memory["unscored"].append(name)

    def evidence(self) -> Node:
        old = self.memory["evidence"]
        if old is None:
            return {}
        sums = np.pad(self.read(reals(2, 2), old["sums"]), ((0, 4), (0, 0)))
        return {name: {"sums": _held(sums), "n_tested": old["n_tested"]} for name in self.memory["learners"]}

    def fill_in(self, learner: Node) -> None:
        """What format 1 left out until it was needed."""
        n_columns = self.weights.n_columns
        sums = {"total": (0,), "signed_total": (0, n_columns), "signed_count": (n_columns,), "settled": (n_columns,)}
        learner.setdefault("starts", {"count": 0} | {name: _held(np.zeros(shape)) for name, shape in sums.items()})
        learner.setdefault("second_moment", _held(np.zeros((0, 0))))
        learner.setdefault("recent_features", None)
        if len(self.scope.archive.claim(learner["traces"]["array"])[0]) == 1:
            learner["traces"] = _held(np.zeros((0, 0)))
        if learner["gain"] and learner["gain"]["type"] == "matrix":
            self.fill_in_gain(learner["gain"])

    def fill_in_gain(self, gain: Node) -> None:
        if not isinstance(gain["anchors"], dict):
            dim = len(self.read(reals(None, budget=EXTRAS), gain["vector"]))
            n_segments = self.weights.n_columns if self.weights.is_path else 1
            gain |= {"anchors": _held(np.zeros((dim, n_segments))), "lengths": _held(np.zeros(n_segments))}

    def from_weighted(self, learner: Node) -> list[Node]:
        """TD with each step weighted by ``γ^t`` and a trace of the ratios."""
        if learner["gain"] is None or not learner["starts"]["count"]:
            return []
        self.fill_in_gain(learner["gain"])
        gain = self.read(MATRIX_GAIN, learner["gain"])
        starts = self.read(STARTS, learner["starts"])
        tally = learner["tally"]
        value, deviations = starts.value(gain.ensemble(gain.system()))
        running, ended = (self.read(reals(None, budget=EXTRAS), tally["survival"][key]) for key in ("running", "ended"))
        gamma = float(self.settings.gamma)
        time_scale = self.settings.time_scale
        reach = np.cumprod(np.append(1, gamma * (1 - ended / np.maximum(running, 1))))
        length = reach[:-1].sum()
        n_episodes = min(running @ gamma ** np.arange(len(running)) / length + 0.5, starts.count)
        mismatch = tally["chi_squared"] / tally["n_steps"] * length

        # These are that release's allowances: for the ratios that it forgot, for missing actions, and for the tail.
        shift = abs(value - tally["discounted_reward"] / tally["discounted_ends"]) if tally["discounted_ends"] else 0.0
        forgotten = 0.4 * mismatch / math.sqrt(mismatch + 5) * deviations.std() * math.sqrt(n_episodes)
        bias = tally["uncorrected"] / tally["n_steps"] * (forgotten + shift * min(1, mismatch / 3) / 2)
        bias += shift * min(1, 10 * mismatch) * min(1, 5 / n_episodes)
        if abs(learner["forgotten"]) > 2.5 * self.read(reals("columns"), learner["forgotten_noise"]).std():
            bias += abs(learner["forgotten"]) / starts.count
        lacking = 1 - tally["ratio"] / tally["n_steps"]
        lacking -= 3 * math.sqrt(max(tally["chi_squared"] / tally["n_steps"] - lacking**2, 0) / tally["n_steps"])
        outcomes, rewards = (self.read(reals(2), tally[key]) for key in ("outcomes", "rewards"))
        beyond = reach[-1] * (time_scale - len(running) * (gamma == 1))
        may_end = ended.any() or rewards[0] == rewards[1]
        possible = time_scale * np.array([min(rewards[0], 0), max(rewards[1], 0)] if may_end else rewards)
        doubt = beyond / time_scale * (1 if may_end else min(1, 2 * beyond / (length + beyond)) ** 3)
        biases = (
            bias
            - math.expm1(-max(lacking - 1e-6, 0) * length) * np.abs(outcomes - value)
            + doubt * np.abs(possible - value)
        )
        first = learner["used"] if not self.scope.known["has_features"] and isinstance(learner["used"], dict) else None
        return [
            self.stratum(value, deviations, (starts.count, n_episodes), starts.signed_count, biases, mismatch, first)
        ]

    def from_weighted_counts(self, sums: Node) -> list[Node]:
        """Doubly robust scores, from counts with ``γ^t`` times the product of ratios in the place of the reward."""
        weighted: Counts = self.read(COUNTS, sums["counts"] | _NO_AGES)
        counts: Counts = self.read(COUNTS, self.memory["counts"] | _NO_AGES)
        states, _, next_states, terminated = weighted.triples()
        is_start = states == weighted.n_states
        size = weighted.n_states + 1
        zeros = np.zeros(weighted.n_rows, np.int64)
        weights, discounts = ~is_start * weighted.counts() * weighted.mean_rewards(), self.settings.gamma * ~terminated
        # Any V will do; this one is TD's under those weights. The last bit of a key is its flag.
        keys = counts.keys[: counts.n_rows] // 2
        order = np.argsort(keys)
        places = np.minimum(np.searchsorted(keys[order], weighted.keys[: weighted.n_rows] // 2), len(keys) - 1)
        flows = sparse.coo_array((weights * discounts, (states, next_states)), (size, size))
        matrix = sparse.diags_array(np.bincount(states, weights, size) + 1e-6) - flows
        values = SparseSystem(matrix).solve(np.bincount(states, weights * counts.mean_rewards()[order[places]], size))

        errors, n_episodes = (
            ~is_start * (discounts * values[next_states] - values[states]),
            weighted.counts() @ is_start,
        )
        by_row = errors * weighted.mean_rewards() + is_start * values[next_states]
        value = float((weighted.counts() @ by_row + sums["reward"]) / n_episodes)
        noise = weighted.signed_sums(zeros, 1, by_row - is_start * value, errors)[0]
        deviations = (noise + self.read(reals("columns"), sums["reward_noise"])) / n_episodes
        signed_count = weighted.signed_sums(zeros, 1, 1.0 * is_start, 0.0 * zeros)[0]
        total, squares = self.read(reals(2), sums["moments"])
        n_effective = min(max(total**2 / max(squares, 1e-300), 1), n_episodes)
        biases = max(1 - total / n_episodes, 0) * np.abs(self.extremes(value) - value)
        mismatch = math.log(n_episodes / n_effective)
        return [self.stratum(value, deviations, (n_episodes, n_effective), signed_count, biases, mismatch, None)]

    def extremes(self, value: float) -> Array:
        episodes = self.memory["episodes"]
        return np.array([min(episodes["lowest_return"], value), max(episodes["highest_return"], value)])

    def stratum(
        self,
        value: float,
        deviations: Array,
        sizes: tuple[float, float],
        signed_count: Array,
        biases: Array,
        mismatch: float,
        starts: Node | None,
    ) -> Node:
        """:param sizes: The number of episodes, and their effective number"""
        (n, n_effective), sums = sizes, np.zeros(lt.N_SUMS)
        sums[[lt.WEIGHT, lt.ENDED, lt.EARLIER_WEIGHT, lt.N_STEPS, lt.N_ENDED]] = n
        sums[[lt.REWARD, lt.REWARDS, lt.LAST_REWARDS]] = n * value
        sums[lt.SQUARED_WEIGHT] = n**2 / n_effective
        sums[lt.SQUARED_REWARDS] = n * (value**2 + n * deviations.var())
        signed = np.zeros((lt.N_SIGNED, len(deviations)))
        signed[[lt.WEIGHT, lt.ENDED]] = signed_count
        signed[lt.REWARD] = n * deviations + value * signed_count
        table = {
            "sums": _held([sums]),
            "signed": _held([signed / self.weights.scale]),
            "extremes": _held([[[np.inf, -np.inf], self.extremes(value)]]),
            "heaviest": _held(np.zeros(1)),
            "known_bias": _held(n * biases),
        }
        return {
            "table": table,
            "divergence": _held(n * mismatch ** np.arange(3)),
            "starts": starts or _held(np.zeros((3, 1))),
        }


def _stream(stamp: int, strata: list[Node]) -> Node:
    return {
        "type": "scores",
        "stamp": stamp,
        "strata": strata,
        "running": {"numbers": _held(np.zeros((0, 3))), "names": {"array": np.zeros((0, 2), np.int64)}},
        "baseline": None,
        "order": {"by_actions": False, "sums": _held(np.zeros(4)), "last_return": math.nan},
        "n_steps": 0,
        "left_out": _held(np.zeros((3, 1))),
        "policy_state": {"dict": []},
    }
