"""An estimator's result (``Fit``), and the guards that widen its interval for errors that the bootstrap cannot see.

A guard widens in one of two ways. A *reach* is a range of values that the data cannot rule out, which the interval must
hold. A *pad* is a bound on a bias, which is added to the ends. The order of the guards does not matter:

    interval = hull(bootstrap interval, every reach) + Σ pads
"""

import math
import operator
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property, reduce

import numpy as np
from scipy import special

from sb3_obi.common.arrays import Array
from sb3_obi.inference.intervals import UNBOUNDED, Interval, IntervalRule

NUMERICAL_TROUBLE = "The numbers overflowed or became NaN; check the rewards, the features and the policy."
NO_VARIATION = (
    "No reward has varied yet, so nothing shows how large one can be. "
    "More steps may show one, or state the lowest and highest possible return as return_range=."
)
NO_START = "No episode has been seen from its start; more steps, or start_states, would give one."
OWN_EPISODES = (
    "If you have the env, run the policy in it: pass eval_env='auto' in training, or the env to evaluate(). "
    "If you have only a log, try a policy closer to what was logged, or 'behavior'."
)
NO_RATIO = (
    "No step can be reweighted for this policy: the chances of the actions taken (action_prob, in a log) are missing, "
    "or one of the two policies has continuous actions with no noise. For a log with discrete actions, "
    f"propensity_model= estimates those chances. {OWN_EPISODES}"
)
_TOO_FEW_BLOCKS = "Too few independent episodes, or groups of like size, to measure the spread; add more."
SELECTION = (
    "Widened because the policy was trained on the data that judge it; data held out of training would not need this."
)
HOLD_OUT = (
    "This policy was fitted to these very data, so they make it look better than it is. "
    "Hold some episodes out of its training, and evaluate it on those."
)
UNENDED = (
    "The env states no time limit, and some of this policy's episodes may never end. "
    "Pass horizon= for the return within that many steps."
)
MOST_UNENDED = 1e-3
"""With no time limit, there is no interval if an episode has more than this chance of outlasting the summed steps."""
MOSTLY_UNSEEN = 0.9
"""There is no interval if the data lack more than this share of the target's behaviour, as it would be a guess."""
_CLEARLY_WIDER = 1.1
"""One fit replaces another only if that is this many times as wide, so that noise in the widths does not choose."""
_WORTH_A_NOTE = 1.02
"""A guard's note is shown only if the guard widens the interval by this factor. Most guards add a little."""


@dataclass(frozen=True)
class Unbounded:
    """Withholds the interval, for the reason in ``note``."""

    note: str


@dataclass(frozen=True)
class Remark:
    """Adds a note to the estimate without widening its interval."""

    note: str


@dataclass(frozen=True)
class Within:
    """Clips the interval to ``values``, outside which the truth cannot lie."""

    values: Interval
    note: str = ""


@dataclass(frozen=True)
class Pad:
    """Moves the lower end down by ``below`` and the upper end up by ``above``. A negative amount counts as zero.

    :param for_unseen: Whether the pad is a worst case for behaviour of the target's that the data lack
    :param is_measured: Whether the bias was measured with its sign, so that two such pads cancel in a difference
    """

    below: float
    above: float
    note: str
    for_unseen: bool = False
    is_measured: bool = False

    @classmethod
    def towards(cls, shift: float, note: str) -> "Pad":
        """Returns a one-sided pad, for a truth that may lie between the estimate and the estimate plus ``shift``."""
        return cls(-shift, shift, note, is_measured=True)

    def added_to(self, interval: Interval) -> Interval:
        return Interval(interval.lower - max(self.below, 0), interval.upper + max(self.above, 0))


@dataclass(frozen=True)
class Include:
    """Widens the interval to hold ``values``. ``for_unseen`` is as in ``Pad``."""

    values: Interval
    note: str
    for_unseen: bool = False

    def reach(self, rule: IntervalRule) -> Interval:
        return self.values


@dataclass(frozen=True)
class Cover:
    """Widens the interval to hold the whole interval of another fit."""

    other: "Fit"
    note: str

    def reach(self, rule: IntervalRule) -> Interval:
        return self.other.interval(rule)[0]


@dataclass(frozen=True)
class Difference:
    """Widens the interval for ``first`` minus ``second`` by as far as each fit's own reaches go from its value.

    A reach often lies inside its own fit's interval, yet outside the narrower interval of a paired difference.
    """

    first: "Fit"
    second: "Fit"
    note: str = "Widened for outcomes or actions that are too rare in the data to have cancelled out."

    def reach(self, rule: IntervalRule) -> Interval:
        first, second = (fit.reached(Interval(fit.value, fit.value), rule) for fit in (self.first, self.second))
        return Interval(first.lower - second.upper, first.upper - second.lower)


@dataclass(frozen=True)
class RareOutcome:
    """Widens the interval for an outcome too rare to have been seen, by the rule of three at the interval's level.

    The outcome has failed to occur in ``n_chances`` trials, and one episode makes ``exposure`` more trials. If it did
    occur, it could lower the return by ``loss`` or raise it by ``gain``:

        reach = min(1, exposure · (1 − tail^(1 / n_chances))) · (loss, gain)
    """

    value: float
    n_chances: float
    loss: float
    gain: float
    exposure: float = 1.0
    note: str = "Widened for an outcome too rare to have been seen in this much data."

    def reach(self, rule: IntervalRule) -> Interval:
        chance = min(self.exposure * (1 - rule.tail ** (1 / self.n_chances)), 1)
        return Interval(self.value - chance * max(self.loss, 0), self.value + chance * max(self.gain, 0))


@dataclass(frozen=True, eq=False)
class Mixture:
    """Widens the interval to the quantiles of a mixture of normal distributions, whose weights are ``chances``.

    Its note is empty by default, because nearly every estimate in training has this guard.
    """

    chances: Array
    means: Array
    std_errors: Array
    note: str = ""

    def reach(self, rule: IntervalRule) -> Interval:
        return Interval(self._lower_end(1, rule.tail), -self._lower_end(-1, rule.tail))

    def _lower_end(self, sign: int, tail: float) -> float:
        """Returns the ``tail`` quantile of ``sign`` times the mixture, by interpolating between the components' own."""
        ends = sign * self.means + special.ndtri(tail) * self.std_errors
        grid = np.union1d(np.linspace(ends.min(), ends.max(), 64), ends)
        below = special.ndtr((grid[:, None] - sign * self.means) / self.std_errors) @ self.chances
        return float(np.interp(math.log(tail), np.log(below + 1e-300), grid))


@dataclass(frozen=True)
class Binomial:
    """Replaces the bootstrap's interval with the exact one for outcomes of 0 or 1 (Clopper and Pearson, 1934)."""

    value: float
    n_episodes: float
    note: str = ""

    def reach(self, rule: IntervalRule) -> Interval:
        ones = min(max(self.value, 0), 1) * self.n_episodes
        zeros = self.n_episodes - ones
        lower = special.betaincinv(ones, zeros + 1, rule.tail) if ones > 0 else 0
        upper = 1 - special.betaincinv(zeros, ones + 1, rule.tail) if zeros > 0 else 1
        return Interval(float(lower), float(upper))


Reach = Include | Cover | Difference | RareOutcome | Mixture
Guard = Unbounded | Remark | Within | Pad | Binomial | Reach


@dataclass(frozen=True)
class Fit:
    """An estimated value with all that is needed to make its interval at any level.

    :param deviations: Each bootstrap replicate minus the value
    :param n_effective: The effective number of independent samples, which is one more than the degrees of freedom
    :param origin: A checksum of the data, and the seed of the bootstrap weights
    :param estimator: The name of the estimator that made the fit
    :param assumption: A sentence for the user on what that estimator assumes, if they should know
    :param runner_up: Another estimator's fit that agrees with this one, and may give a narrower difference
    """

    value: float
    deviations: Array
    n_effective: float
    guards: tuple[Guard, ...] = ()
    diagnostics: dict[str, float] = field(default_factory=dict)
    origin: tuple[int, int] = (0, 0)
    estimator: str = ""
    assumption: str | None = None
    runner_up: "Fit | None" = None

    @classmethod
    def unbounded(cls, note: str, n_columns: int, value: float = 0.0) -> "Fit":
        return cls(value, np.full(n_columns, np.nan), 0, (Unbounded(note),))

    def guarded(self, *guards: Guard) -> "Fit":
        return replace(self, guards=self.guards + guards)

    def refusing(self, note: str) -> "Fit":
        """Returns this fit with no interval, and with ``note`` as the only reason given."""
        return replace(self, guards=(Unbounded(note),))

    @property
    def refusal(self) -> str | None:
        """The reason why there is no interval at any level, or None if there is one."""
        for guard in self.guards:
            if isinstance(guard, Unbounded):
                return guard.note
        if self.n_effective < 2:
            return _TOO_FEW_BLOCKS
        return next(filter(None, (guard.other.refusal for guard in self.guards if isinstance(guard, Cover))), None)

    @property
    def possible(self) -> Interval | None:
        """The range that the truth is known to lie in, if any."""
        return next((guard.values for guard in self.guards if isinstance(guard, Within)), None)

    @cached_property
    def width(self) -> float:
        """The width of the 95% interval. Estimators are chosen by it, whatever level the user asks for."""
        return self.interval(IntervalRule("se"))[0].width

    def revised(self, value: float, deviations: Array, worth: float) -> "Fit":
        """Returns this fit moved to another value, with its guards moved too.

        :param worth: The share of the effective episodes that the new value rests on
        """
        shift, guards = value - self.value, list[Guard]()
        for guard in self.guards:
            if isinstance(guard, RareOutcome):
                guard = replace(guard, value=guard.value + shift, n_chances=guard.n_chances * worth)
            elif isinstance(guard, Binomial):
                guard = Binomial(value, guard.n_episodes * worth)
            elif isinstance(guard, Include):
                guard = replace(guard, values=Interval(guard.values.lower + shift, guard.values.upper + shift))
            guards.append(guard)
        return replace(self, value=value, deviations=deviations, guards=tuple(guards))

    def only(self, share: float) -> "Fit":
        """Returns this fit with each guard that is marked ``for_unseen`` scaled down by ``share``."""
        guards: list[Guard] = []
        for guard in self.guards:
            if isinstance(guard, Pad) and guard.for_unseen:
                guard = replace(guard, below=share * guard.below, above=share * guard.above)
            elif isinstance(guard, Include) and guard.for_unseen:
                ends = (self.value + share * (end - self.value) for end in astuple(guard.values))
                guard = replace(guard, values=Interval(*ends))
            guards.append(guard)
        return replace(self, guards=tuple(guards))

    def less(self, other: "Fit", pads_named: tuple[str, str] = ("", "")) -> "Fit":
        """Returns this fit minus the other, replicate by replicate. Pads add up, unless their signs were measured.

        :param pads_named: The prefixes for the notes of this fit's guards and of the other's
        """
        guards: list[Guard] = [Difference(self, other)]
        shifts: dict[str, float] = {}
        for fit, name, sign in zip((self, other), pads_named, (1, -1), strict=True):
            for guard in (Unbounded(fit.refusal),) if fit.refusal else fit.guards:
                if isinstance(guard, Pad) and guard.is_measured:
                    shifts[guard.note] = shifts.get(guard.note, 0) + sign * guard.above
                elif isinstance(guard, Pad):
                    below, above = (guard.below, guard.above)[::sign]
                    guards.append(Pad(below, above, name + guard.note))
                elif isinstance(guard, Remark | Unbounded):
                    guards.append(replace(guard, note=name + guard.note))
        guards += [Pad.towards(shift, note) for note, shift in shifts.items()]
        if (ours := self.possible) and (theirs := other.possible):
            guards.append(Within(Interval(ours.lower - theirs.upper, ours.upper - theirs.lower)))
        n_effective = min(self.n_effective, other.n_effective)
        return Fit(self.value - other.value, self.deviations - other.deviations, n_effective, tuple(guards))

    def reached(self, interval: Interval, rule: IntervalRule) -> Interval:
        """Returns the interval widened to hold every reach but a ``Mixture``, whose spread the replicates have."""
        reaches = (each.reach(rule) for each in self.guards if isinstance(each, Reach) and type(each) is not Mixture)
        return reduce(operator.or_, reaches, interval)

    def padded(self, interval: Interval) -> Interval:
        """Returns the interval with every pad added."""
        for guard in self.guards:
            interval = guard.added_to(interval) if isinstance(guard, Pad) else interval
        return interval

    def interval(self, rule: IntervalRule) -> tuple[Interval, str | None]:
        """Returns the guarded interval, and the notes of those guards that would widen it noticeably on their own."""
        if refusal := self.refusal:
            return UNBOUNDED, refusal
        exact = next((guard for guard in self.guards if isinstance(guard, Binomial)), None)
        central = exact.reach(rule) if exact else rule(self.value, self.deviations, self.n_effective)
        alone = [central | guard.reach(rule) if isinstance(guard, Reach) else central for guard in self.guards]
        whole = self.padded(reduce(operator.or_, alone, central))
        if not math.isfinite(whole.width):
            return UNBOUNDED, NUMERICAL_TROUBLE
        rounding = 1e-9 * max(abs(self.value), whole.width)
        whole |= Interval(self.value - rounding, self.value + rounding)
        notes = []
        for guard, interval in zip(self.guards, alone, strict=True):
            width = guard.added_to(interval).width if isinstance(guard, Pad) else interval.width
            if isinstance(guard, Remark) or width > _WORTH_A_NOTE * central.width + 1e-12 * abs(self.value):
                notes.append(guard.note)
            if isinstance(guard, Within):
                whole = Interval(max(whole.lower, guard.values.lower), min(whole.upper, guard.values.upper))
        return whole, " ".join(filter(None, dict.fromkeys(notes))) or None


def clearly_narrower(fit: Fit, other: Fit, margin: float = 1.0) -> bool:
    """Returns whether ``fit`` is narrower than ``other`` by enough to prefer it, and by a further ``margin``."""
    return _CLEARLY_WIDER * margin * fit.width < other.width
