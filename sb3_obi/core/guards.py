"""A fit, and the guards that widen its interval for what the bootstrap cannot see.

Guards are of two kinds, and combine by one rule whatever their order. A *reach* names values that the data cannot rule
out, and a *pad* bounds a bias:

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
    "This policy was fitted to these very data, so they cannot tell its skill from its luck. "
    "Hold some episodes out of its training, and evaluate it on those."
)
UNENDED = (
    "The env states no time limit, and some of this policy's episodes may never end. "
    "Pass horizon= for the return within that many steps."
)
MOST_UNENDED = 1e-3
"""The chance that an episode outlasts the sums, where there is no limit."""
MOSTLY_UNSEEN = 0.9
"""The share of a target's behaviour that the data must lack for there to be no interval."""
CLEARLY = 1.1
"""An estimate that assumes more is used only if the other is this many times as wide."""
_WORTH_A_NOTE = 1.02


@dataclass(frozen=True)
class Unbounded:
    note: str


@dataclass(frozen=True)
class Remark:
    """Says how the fit was changed, though it widens nothing."""

    note: str


@dataclass(frozen=True)
class Within:
    """No other value is possible, so the interval is cut off there."""

    values: Interval
    note: str = ""


@dataclass(frozen=True)
class Pad:
    """Allow for a bias of up to ``below`` or ``above``. A negative one counts as none.

    :param for_unseen: It is the worst case for what the target does and the data lack
    :param is_measured: The bias was measured with its sign, so two like pads cancel in a difference
    """

    below: float
    above: float
    note: str
    for_unseen: bool = False
    is_measured: bool = False

    @classmethod
    def towards(cls, shift: float, note: str) -> "Pad":
        """The truth may lie up to this far from the estimate, on that side alone."""
        return cls(-shift, shift, note, is_measured=True)

    def added_to(self, interval: Interval) -> Interval:
        return Interval(interval.lower - max(self.below, 0), interval.upper + max(self.above, 0))


@dataclass(frozen=True)
class Include:
    """Reach at least to these values."""

    values: Interval
    note: str
    for_unseen: bool = False

    def reach(self, rule: IntervalRule) -> Interval:
        return self.values


@dataclass(frozen=True)
class Cover:
    """Hold the whole interval of another fit."""

    other: "Fit"
    note: str

    def reach(self, rule: IntervalRule) -> Interval:
        return self.other.interval(rule)[0]


@dataclass(frozen=True)
class Difference:
    """For ``first`` less ``second``: go as far as their own reaches do from the values themselves.

    Those often lie within one fit's own interval, but not within the narrower one of a paired difference.
    """

    first: "Fit"
    second: "Fit"
    note: str = "Widened for outcomes or actions that are too rare in the data to have cancelled out."

    def reach(self, rule: IntervalRule) -> Interval:
        first, second = (fit.reached(Interval(fit.value, fit.value), rule) for fit in (self.first, self.second))
        return Interval(first.lower - second.upper, first.upper - second.lower)


@dataclass(frozen=True)
class RareOutcome:
    """Allow for one outcome too rare to have shown up: the rule of three, at the interval's own level.

    It has had ``n_chances`` to show, gets ``exposure`` more in an episode, and could lose ``loss`` or gain ``gain``:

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
    """Reach to the quantiles of a mixture of normal distributions, which have these chances."""

    chances: Array
    means: Array
    std_errors: Array
    note: str = ""
    """It is on nearly every estimate in training, so to speak of it would tell nothing."""

    def reach(self, rule: IntervalRule) -> Interval:
        return Interval(self._lower_end(1, rule.tail), -self._lower_end(-1, rule.tail))

    def _lower_end(self, sign: int, tail: float) -> float:
        """It lies among the components' own quantiles, and is found on a grid between those."""
        ends = sign * self.means + special.ndtri(tail) * self.std_errors
        grid = np.union1d(np.linspace(ends.min(), ends.max(), 64), ends)
        below = special.ndtr((grid[:, None] - sign * self.means) / self.std_errors) @ self.chances
        return float(np.interp(math.log(tail), np.log(below + 1e-300), grid))


@dataclass(frozen=True)
class Binomial:
    """Each episode gives 0 or 1, so Clopper and Pearson's exact interval (1934) takes the place of the bootstrap's."""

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
    """
    :param deviations: Each bootstrap replicate less the value
    :param n_effective: How many independent samples of like size they are worth; one more than the degrees of freedom
    :param origin: A checksum of the data, and the seed of the weights
    :param estimator: The name of what made it
    :param assumption: What that estimator has taken on trust, where the user should know
    :param runner_up: Another estimator's fit, which the data bore out too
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
        """With no interval, for this reason alone."""
        return replace(self, guards=(Unbounded(note),))

    @property
    def refusal(self) -> str | None:
        """Why there is no interval at any level, if so."""
        for guard in self.guards:
            if isinstance(guard, Unbounded):
                return guard.note
        if self.n_effective < 2:
            return _TOO_FEW_BLOCKS
        return next(filter(None, (guard.other.refusal for guard in self.guards if isinstance(guard, Cover))), None)

    @property
    def possible(self) -> Interval | None:
        return next((guard.values for guard in self.guards if isinstance(guard, Within)), None)

    @cached_property
    def width(self) -> float:
        """At the usual level, so that no choice of estimator depends on the level or kind of interval asked for."""
        return self.interval(IntervalRule("se"))[0].width

    def revised(self, value: float, deviations: Array, worth: float) -> "Fit":
        """The same fit around another value, from data that are worth this share of the episodes."""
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
        """With this share of its worst cases for the unseen."""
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
        """Replicate by replicate. Bounds on a bias are added, since pairing cannot be trusted to cancel it.

        :param pads_named: What to put before the notes of each fit's guards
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
        """The interval, widened to what the replicates do not show. They do show a mixture's spread."""
        reaches = (each.reach(rule) for each in self.guards if isinstance(each, Reach) and type(each) is not Mixture)
        return reduce(operator.or_, reaches, interval)

    def padded(self, interval: Interval) -> Interval:
        for guard in self.guards:
            interval = guard.added_to(interval) if isinstance(guard, Pad) else interval
        return interval

    def interval(self, rule: IntervalRule) -> tuple[Interval, str | None]:
        """The guarded interval, and the notes of the guards that would each widen it noticeably."""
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
    return CLEARLY * margin * fit.width < other.width
