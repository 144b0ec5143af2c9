"""Run the rounds of Local SGD, and make an interval from their path (Li, Liang, Chang and Zhang, 2022).

Three runs see the same data. The MAIN run gives the estimate. The SHIFTED run starts elsewhere, so its gap from the
main one shows how much the start still matters. The HALF run takes half the step, so its gap shows the step's bias.
"""

import math
import pickle
import uuid
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from sb3_obi.common.arrays import Array, check_count, check_real, finite
from sb3_obi.core.guards import Fit, Guard, Pad, Unbounded
from sb3_obi.lsa.step_sizes import StepSize, check_step_size
from sb3_obi.runs.workers import Workers, packed

MAIN, SHIFTED, HALF = range(3)
STEP_SHARES = np.array([1.0, 1.0, 0.5])
_FEWEST_AVERAGED = 20
"""Random scaling is asymptotic in the rounds after the burn-in, so a shorter path is refused."""
_MOST_ROUNDS = 1_000_000
"""The critical value is worked out from every round, so their number is limited."""
_MOST_STORED = 10**8
"""The most numbers in the path, which is kept whole. They take 800 MB."""
_MOST_REMEMBERED = 0.25
"""If more than this share of the start's error is left, the padding for it would be mostly extrapolation."""
_DIVERGED = "The iterates diverged; use a smaller step size."


@dataclass(frozen=True)
class Round:
    """One round of local steps, as the server describes it to the clients.

    :param first_step: How many local steps each client has taken before it
    :param alpha: The size of each step
    """

    number: int
    first_step: int
    n_steps: int
    alpha: float
    is_last: bool


class Client(Protocol):
    """One owner of data, which takes local steps on them."""

    def train(self, thetas: Array, turn: Round) -> tuple[Array, Array]:
        """Take a round's steps from the three runs' parameters, (d, 3). Returns the new ones, and numbers to report.

        The result must depend on nothing else, since any worker may be asked, and more than once.
        """


class Schedule:
    """The number and size of the local steps in each round.

    Round m has ``E_m = ⌈local_steps · m^growth⌉`` steps, each of size ``step_size(m) · E_1 / E_m``.
    """

    def __init__(self, n_rounds: int, local_steps: int, growth: float, step_size: StepSize) -> None:
        check_count("n_rounds", n_rounds, 1, _MOST_ROUNDS)
        check_count("local_steps", local_steps, 1)
        check_real("growth", growth, lambda x: 0 <= x < 1, "from 0 to below 1")
        check_step_size(step_size, optional=False)
        if step_size.extrapolate:
            raise ValueError("step_size: extrapolate does not apply to rounds, whose interval allows for the bias")
        self.burn_in = step_size.burn_in or n_rounds // 5
        if n_rounds - self.burn_in < _FEWEST_AVERAGED:
            raise ValueError(
                f"n_rounds must leave {_FEWEST_AVERAGED} after the burn-in of {self.burn_in}, got {n_rounds}"
            )
        numbers = np.arange(1.0, n_rounds + 1)
        steps = np.ceil(local_steps * numbers**growth - 1e-9).astype(np.int64)
        alphas = step_size(numbers) * local_steps / steps
        columns = zip((steps.cumsum() - steps).tolist(), steps.tolist(), alphas.tolist(), strict=True)
        self.rounds = [Round(number, *row, number == n_rounds - 1) for number, row in enumerate(columns)]
        self.n_steps = int(steps.sum())
        self.averaged_steps = tuple(steps[self.burn_in :].tolist())


def shares(client_weights: ArrayLike | None, n_clients: int) -> Array:
    """Return the clients' weights in the average, which sum to one."""
    if not n_clients:
        raise ValueError("there must be at least one client")
    weights = np.ones(n_clients) if client_weights is None else finite("client_weights", client_weights)
    if weights.shape != (n_clients,) or not (weights > 0).all():
        raise ValueError(f"client_weights must be {n_clients} positive numbers, one for each client")
    return np.asarray(weights / weights.sum())


def random_offset(start: Array) -> Array:
    """Return the shifted run's offset. No coordinate is near zero, so it is unlikely to miss a slow direction."""
    draws = np.random.default_rng(0).normal(size=len(start))
    return np.asarray(0.1 * (draws + np.sign(draws)) * (1 + np.abs(start).max()))


@lru_cache(maxsize=256)
def _client(job: bytes) -> Client:
    """Unpickle a client once in each worker, so that it need not find its place in the data again at every round."""
    client: Client = pickle.loads(job)[0]
    return client


def _train(client: Client | bytes, thetas: Array, turn: Round) -> tuple[Array, Array]:
    client = _client(client) if isinstance(client, bytes) else client
    if turn.is_last:
        _client.cache_clear()
    with np.errstate(all="ignore"):
        return client.train(np.array(thetas), turn)


@dataclass(frozen=True)
class Path:
    """The averaged parameters and the clients' reports, from the rounds after the burn-in.

    :param thetas: The main run's averaged parameters, (rounds, d)
    :param means: Each run's mean over those rounds, (d, 3)
    :param reports: (rounds, clients, numbers)
    :param offset: The shifted run's start less the others'
    """

    thetas: Array
    means: Array
    reports: Array
    start: Array
    offset: Array

    @classmethod
    def run(
        cls,
        clients: Sequence[Client],
        weights: Array,
        start: Array,
        offset: Array,
        schedule: Schedule,
        workers: Workers,
    ) -> "Path":
        """Run every round, on the workers if there are any."""
        if len(schedule.rounds) * len(start) > _MOST_STORED:
            raise ValueError(f"n_rounds times the number of parameters must be at most {_MOST_STORED:,}")
        thetas = np.column_stack([start, start + offset, start])
        total = 0.0
        path = []
        reports = []
        with closing(workers), np.errstate(all="ignore"):
            sent = [packed((client, uuid.uuid4())) if workers.elsewhere else client for client in clients]
            for turn in schedule.rounds:
                local, reported = zip(*workers.in_order(_train, [(c, thetas, turn) for c in sent]), strict=True)
                thetas = np.tensordot(weights, local, 1)
                if turn.number >= schedule.burn_in:
                    total += thetas
                    path.append(thetas[:, MAIN].copy())
                    reports.append(reported)
        return cls(np.array(path), np.asarray(total) / len(path), np.array(reports), start, offset)

    def remembered(self, c: Array | None = None) -> float:
        """Return a rough bound on the share of the start's error that is left.

        Parameters that never moved are left out, unless ``c`` reads them.
        """
        left = (self.means[:, SHIFTED] - self.means[:, MAIN]) / self.offset
        counts = (self.means[:, MAIN] != self.start) | (np.abs(left - 1) > 1e-9) | (False if c is None else c != 0)
        return float(np.linalg.norm(left[counts]))

    def fit(self, path: Array, at_half_step: float, remembered: float, distance: float) -> Fit:
        """Return the mean of the rounds' estimates, padded for the start and for the step size.

        :param path: The estimate of each round
        :param at_half_step: The estimate of the run at half the step
        :param remembered: The share of the start's error that is left
        :param distance: How far the iterates have come, in the estimate's units
        """
        value = float(path.mean())
        to_go = distance * remembered / max(1 - remembered, 1e-9)
        # A bias in proportion to the step is twice what halving the step takes away.
        bias = 2 * (value - at_half_step)
        arrival = f"The iterates have not arrived: {min(remembered, 1):.2%} of their start is still remembered."
        guards: tuple[Guard, ...] = (
            Pad(to_go, to_go, f"{arrival} Widened for that."),
            Pad(bias, -bias, "Widened because the estimate still depends on the step size."),
        )
        if not math.isfinite(value + bias + remembered) or remembered > 10 * math.sqrt(len(self.start)):
            guards = (Unbounded(_DIVERGED),)
        elif remembered > _MOST_REMEMBERED:
            guards = (Unbounded(f"{arrival} Use more rounds, more local steps or a larger step size."),)
        return Fit(value, path - value, len(path), guards, {"start_remembered": remembered, "step_bias": bias})
