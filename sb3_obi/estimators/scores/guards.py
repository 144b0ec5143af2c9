"""Turns the scores' solution into a ``Fit``, with guards for what the data lack. docs/method.md tabulates the rules."""

import math

import numpy as np

from sb3_obi.core import guards
from sb3_obi.core.guards import Binomial, Fit, Guard, Pad, RareOutcome
from sb3_obi.core.returns import RATE
from sb3_obi.estimators.scores import life_table as lt
from sb3_obi.estimators.scores.distance import SAME_POLICY
from sb3_obi.estimators.scores.solution import SCORES, ScoreSolution
from sb3_obi.inference.testing import SIGNIFICANT

TOO_FEW = (
    "Too few episodes have been seen from start to end. Give it more steps; in training, eval_env='auto' adds some."
)
_TOO_FAR = f"The data come from policies too far from this one to speak for it. {guards.OWN_EPISODES}"
_AMPLE_EPISODES = 100
"""With this many effective episodes, half of a shortfall that is within its own noise is put down to noise."""


def guarded_fit(solution: ScoreSolution, divergence: float) -> Fit:
    """Returns the solution's value and replicates, with every guard that applies.

    :param divergence: The mean of the steps' ``divergences``
    """
    mismatch = divergence * float(solution.behavior.occupancy[:-1].sum())
    deviations = solution.at_start(solution.errors).numpy(force=True)
    diagnostics = solution.diagnostics | {"mismatch": mismatch}
    fit = Fit(solution.value, deviations, solution.n_effective, (), diagnostics, estimator=SCORES)
    is_binomial = mismatch < SAME_POLICY and _is_binary(solution)
    if refusal := _refusal(solution, mismatch, is_binomial):
        return fit.refusing(refusal)
    below, above = (solution.table.known_bias / solution.sums[0, lt.WEIGHT]).tolist()
    inherited = Pad(below, above, "Widened for the bias of an older release's sums; evaluate the data again.")
    if is_binomial:
        return fit.guarded(Binomial(fit.value, fit.n_effective), _tail(solution), inherited, RATE)
    return fit.guarded(*_rare_outcomes(solution), _shortfall(solution), _tail(solution), inherited)


def selection_pad(shift: float) -> Pad:
    """Returns a pad for a target that was trained on the data, which favours the episodes that did well by chance.

    :param shift: What the importance weights added to the value. All of it may be such bias
    """
    return Pad(shift, -shift, guards.SELECTION)


def left_out_pad(solution: ScoreSolution, n_episodes: int) -> Pad:
    """Returns a pad for this many more episodes without ratios, in which the target might have got any return seen."""
    share = n_episodes / (n_episodes + solution.n_starts)
    note = (
        f"Widened because {share:.1%} of the episodes lack the chances of their actions (action_prob). "
        "If those episodes are like the rest, pass stationary=True."
    )
    return _unseen_pad(solution, share, note)


def _unseen_pad(solution: ScoreSolution, share: float, note: str) -> Pad:
    """Returns a pad for a share of the target's episodes that may all have the lowest return, or all the highest."""
    loss, gain = _distances(solution)
    return Pad(share * loss, share * gain, note, for_unseen=True)


def _distances(solution: ScoreSolution) -> tuple[float, float]:
    """Returns how far below and above the value an unseen return may lie.

    That is as far as the returns seen, within any range that the user has stated. Until returns vary, it is that range.
    """
    loss, gain = solution.distances_seen
    if solution.settings.finite_range and not solution.returns_vary:
        loss = gain = math.inf
    low, high = solution.settings.return_range or (-math.inf, math.inf)
    return min(loss, solution.value - low), min(gain, high - solution.value)


def _is_binary(solution: ScoreSolution) -> bool:
    """Returns whether every episode's undiscounted return is 0 or 1."""
    rewards, squares = solution.sums[:, [lt.REWARDS, lt.SQUARED_REWARDS]].T
    extremes = solution.table.extremes
    return bool(
        solution.settings.gamma == 1
        and (rewards.any() or solution.settings.is_rate)
        and np.array_equal(rewards, squares)
        and np.isin(extremes[np.isfinite(extremes)], (0, 1)).all()
        and 0 <= solution.value <= 1 + 1e-9
    )


def _refusal(solution: ScoreSolution, mismatch: float, is_binomial: bool) -> str | None:
    """Returns the reason to give no interval, if there is one."""
    target, settings, sums = solution.target, solution.settings, solution.sums
    unfinished = target.occupancy[-1] > 0.5 and target.n_left and not sums[:, lt.N_TRUNCATED].any()
    if solution.n_starts < 2 or unfinished:
        return TOO_FEW
    if settings.is_open_ended and target.alive[-1] * target.tail.outlasting > guards.MOST_UNENDED:
        return guards.UNENDED
    if not (sums[:, lt.SQUARED_REWARDS].any() or settings.finite_range or is_binomial):
        return guards.NO_VARIATION
    if solution.shortfall > guards.MOSTLY_UNSEEN:
        return f"The target takes actions that the data never do. {_TOO_FAR}"
    # Importance sampling needs e^KL episodes (Chatterjee and Diaconis, 2018), and KL is at least mismatch / 4.
    return _TOO_FAR if solution.n_effective < 2 or mismatch / 4 > math.log(solution.n_starts) else None


def _rare_outcomes(solution: ScoreSolution) -> list[Guard]:
    """Returns the rule of three for each way in which an episode with an extreme return may have gone unseen."""
    value, target = solution.value, solution.target
    rare: list[Guard] = [RareOutcome(value, solution.n_effective, *_distances(solution))]
    # Where weights have a long tail, as with Gaussian actions, the heaviest episode is a count of one, and about two
    # more like it may be missing. That is half of the rule of three.
    note = "Widened because the estimate leans on a few episodes that the behaviour seldom plays."
    rare.append(RareOutcome(value, solution.n_heaviest, *_distances(solution), 0.5, note))
    if (solution.reward_variances <= 1e-13 * solution.behavior.means[:, lt.REWARD] ** 2).all():
        # Rewards depend on the age alone, so episodes differ only in when they end, and any step might be an end.
        n_chances = solution.n_effective * len(solution.sums) / target.occupancy[:-1].sum()
        unended = float(target.alive[-1 if target.n_left else -2]) if solution.returns_vary else 1.0
        rare.append(RareOutcome(value, n_chances, value, -value, unended))
    return rare


def _shortfall(solution: ScoreSolution) -> Pad:
    """Returns a pad for the share m of the target's behaviour that the data lack.

    The bootstrap already sees the weights' own noise, ``s = √(1/n − 1/N)``. So m is waived as far as there are enough
    episodes to trust s, and is not waived at all once it is too large to be noise:

        waived = min(m · n / (n + _AMPLE_EPISODES), max(4s − m, 0))
    """
    n, shortfall = solution.n_effective, solution.shortfall
    noise = math.sqrt(max(1 / n - 1 / solution.n_starts, 0))
    waived = min(shortfall * n / (n + _AMPLE_EPISODES), max(SIGNIFICANT * noise - shortfall, 0))
    note = f"Widened because {shortfall:.1%} of the target's episodes are of kinds that the data lack."
    return _unseen_pad(solution, shortfall - waived, note)


def _tail(solution: ScoreSolution) -> Pad:
    """Returns a pad for the error of extrapolating past the longest episodes."""
    target = solution.target
    # If no return has varied, the task might just as well end right after the longest episode.
    beyond = 0.0 if solution.returns_vary else float(target.occupancy[-1] * target.tail.value)
    drift = target.tail_drift
    advice = "gamma=1 gives the return within the time limit" if target.gamma < 1 else "longer ones would help"
    note = f"Widened because {target.tail_share:.1%} of the discounted steps lie past the longest episodes; {advice}."
    return Pad(max(drift, beyond), max(drift, -beyond), note)
