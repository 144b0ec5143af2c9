"""The keywords that the callback, ``evaluate`` and ``Evaluator`` share."""

import dataclasses
import difflib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import torch
from numpy.typing import ArrayLike

from sb3_obi.common.arrays import check_choice, check_count, check_device, check_real, numeric
from sb3_obi.common.spaces import Batch
from sb3_obi.core.methods import METHODS
from sb3_obi.core.metrics import RETURN, REWARD, SUCCESS, Metric, check_metric
from sb3_obi.inference.intervals import IntervalRule
from sb3_obi.inference.spread import SCHEME_OF_KIND
from sb3_obi.lsa.step_sizes import StepSize, check_step_size
from sb3_obi.lsa.weights import Weights

MAX_HORIZON = 200_000
"""With ``gamma=1`` the estimators keep sums for each age of an episode, so memory limits the horizon."""
NO_LIMIT = 0
"""The ``time_limit`` of a live env that states none. Its episodes must be seen to end."""
LEAST_OPEN_HORIZON = 100
"""With no time limit, sums are taken at least this far, even before any long episode has been seen."""
LEAST_HISTORY_BYTES = 2**20
"""Less would not hold a few images."""
Features = Callable[[Batch], ArrayLike | torch.Tensor]


class Keywords(TypedDict, total=False):
    """The fields of ``Settings`` that users pass, but for the seed. None stands for the default."""

    gamma: float | None
    metric: Metric
    horizon: int | None
    return_range: tuple[float, float] | None
    method: Literal["td", "tdc", "gtd1", "gtd2"]
    step_size: StepSize | None
    features: Features | Literal["network"] | None
    trace_decay: float
    estimator: Literal["auto", "scores", "model"]
    estimand: Literal["value", "fixed_point"]
    interval: Literal["auto", "quantile", "se", "anytime", "plugin", "batch_means", "random_scaling"]
    alternative: Literal["two-sided", "greater", "less"]
    weights: Literal["episode", "step"]
    n_bootstrap: int
    confidence_level: float
    device: str
    markov: bool
    stationary: bool
    trained_on_data: bool
    history_bytes: int


@dataclass(frozen=True)
class Settings:
    """The settings of an evaluation, checked.

    :param gamma: The discount. 1 means the plain return of an episode, time limit included
    :param metric: What is summed: "reward"; "return", as Monitor records it; "length"; "success"; a key of ``info``;
        or a function of a step's observation, action, reward, next observation and info. Any but the first makes
        ``gamma`` 1 by default
    :param horizon: The time limit. A log needs it for ``gamma=1``, or if it has one flag for both kinds of end
    :param return_range: The least and the greatest return that an episode can have, discounted as the value is
    :param method: "td", "tdc", "gtd1" or "gtd2". Under the matrix gain they are the same estimator
    :param step_size: None for the matrix gain, or a ``Polynomial`` or ``Constant`` scalar step
    :param features: A function from a batch of observations to an (n, d) array
    :param trace_decay: The λ of TD(λ)
    :param estimand: "value", or "fixed_point" for TD's limit with these features, which may not be the value
    :param estimator: "model" lets a learned model of the env give the answer, on Box observations
    :param interval: "quantile", "se", or "auto" for their union; "anytime" holds however often you look;
        "plugin", "batch_means" and "random_scaling" need no ensemble
    :param alternative: "greater" for a lower bound alone, "less" for an upper one
    :param weights: Hold each bootstrap weight for an "episode", or draw one for each "step"
    :param n_bootstrap: The number of replicates
    :param confidence_level: The chance that the interval holds the truth
    :param seed: Seeds the bootstrap. No global generator is used
    :param device: Where the replicates are worked out, dense features are solved and the learned model runs
    :param markov: State that an observation holds all that matters of the episode's past. On finite spaces, the
        interval is then narrower
    :param stationary: State that the env stays the same throughout the training or the log. The interval is then
        narrower
    :param trained_on_data: The targets were fitted to these very data. Assumed of any target that changes
    :param history_bytes: The most that stored transitions may take
    :param time_limit: The one that a live env states. Unlike ``horizon``, it gives way to the episodes that are seen
    :param counts_events: The metric has been seen to be True or False, so even a run of zeros shows its scale
    """

    gamma: float = 0.99
    horizon: int | None = None
    method: str = "td"
    step_size: StepSize | None = None
    features: Features | None = None
    trace_decay: float = 0.0
    estimand: str = "value"
    interval: str = "auto"
    alternative: str = "two-sided"
    weights: str = "episode"
    n_bootstrap: int = 200
    confidence_level: float = 0.95
    seed: int | None = None
    device: str = "cpu"
    trained_on_data: bool = False
    history_bytes: int = 256 * 2**20
    time_limit: int | None = None
    metric: Metric = REWARD
    estimator: str = "auto"
    return_range: tuple[float, float] | None = None
    markov: bool = False
    stationary: bool = False
    counts_events: bool = False

    @classmethod
    def of(cls, keywords: Mapping[str, Any], **defaults: Any) -> "Settings":
        """Check a user's keywords. One that is left out, or None, takes its value from ``defaults``."""
        names = [field.name for field in dataclasses.fields(cls)]
        for name in keywords.keys() - names:
            nearest = difflib.get_close_matches(name, names, n=1)
            advice = f"did you mean {nearest[0]!r}?" if nearest else f"the keywords are {', '.join(names)}"
            raise TypeError(f"unknown keyword {name!r}; {advice}")
        given = {name: value for name, value in keywords.items() if value is not None}
        if given.get("metric", REWARD) != REWARD:
            defaults["gamma"] = 1
        if "horizon" in given and given.get("time_limit") == NO_LIMIT:
            del given["time_limit"]
        return cls(**defaults | given)

    def __post_init__(self) -> None:
        check_real("gamma", self.gamma, lambda x: 0 <= x <= 1, "from 0 to 1")
        check_metric(self.metric)
        if self.metric == RETURN and self.gamma != 1:
            raise ValueError("metric='return' is not discounted; leave gamma out, or use metric='reward'")
        check_choice("method", self.method, METHODS)
        check_choice("estimand", self.estimand, ("value", "fixed_point"))
        check_choice("estimator", self.estimator, ("auto", "scores", "model"))
        check_choice("weights", self.weights, ("episode", "step"))
        check_device(self.device)
        object.__setattr__(self, "device", str(self.device))
        check_count("history_bytes", self.history_bytes, LEAST_HISTORY_BYTES)
        IntervalRule(self.interval, self.confidence_level, self.alternative).weights(0, self.n_bootstrap)
        check_real("trace_decay", self.trace_decay, lambda x: 0 <= x <= 1, "from 0 to 1")
        if self.trace_decay and self.method != "td":
            raise ValueError("trace_decay needs method='td': the gradient methods are defined here for one step")
        for name, least in (("horizon", 1), ("time_limit", NO_LIMIT), ("seed", 0)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least)
        for name in ("trained_on_data", "markov", "stationary"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, got {getattr(self, name)!r}")
        if self.return_range is not None:
            ends = numeric("return_range", self.return_range).astype(float)
            if ends.shape != (2,) or not ends[0] < ends[1]:
                raise ValueError(f"return_range must be (lowest, highest), got {self.return_range!r}")
            object.__setattr__(self, "return_range", tuple(ends.tolist()))
        check_step_size(self.step_size)
        if self.features is not None and not callable(self.features):
            raise TypeError(f"features must be None or a function of observations, got {self.features!r}")
        if self.gamma == 1 and self.return_horizon is None:
            raise ValueError(
                "gamma=1 needs a time limit, as an episode might never end, and none is known: "
                "pass it as horizon= or --horizon (if episodes always end, any bound on their length), "
                "or use gamma below 1"
            )
        if (self.return_horizon or 0) > MAX_HORIZON:
            raise ValueError(
                f"gamma=1 takes a horizon of at most {MAX_HORIZON:,} steps; lower it, or use gamma below 1"
            )
        if self.gamma == 1 and (self.step_size is not None or self.trace_decay or self.estimand == "fixed_point"):
            raise ValueError(
                "gamma=1 has no TD fixed point: leave step_size, trace_decay and estimand at their defaults"
            )

    @property
    def scheme(self) -> type[Weights]:
        """The kind of weights that this kind of interval needs."""
        return SCHEME_OF_KIND[self.interval]

    @property
    def finite_range(self) -> tuple[float, float] | None:
        return self.return_range if self.return_range and all(map(math.isfinite, self.return_range)) else None

    @property
    def is_rate(self) -> bool:
        """Whether an episode is known to give between 0 and 1, even before any has given more than 0."""
        return self.gamma == 1 and (self.metric == SUCCESS or self.counts_events or self.return_range == (0, 1))

    @property
    def return_horizon(self) -> int | None:
        """The step after which rewards stop counting, if there is one."""
        if self.gamma < 1:
            return None
        return self.horizon or self.time_limit or (LEAST_OPEN_HORIZON if self.is_open_ended else None)

    @property
    def is_open_ended(self) -> bool:
        """Whether the return is wanted in an env with no time limit. A horizon must then leave no episode running."""
        return self.gamma == 1 and self.time_limit == NO_LIMIT

    @property
    def last_counted_step(self) -> int:
        """The last step that could count with ``gamma=1``, whatever time limit the env turns out to have."""
        return self.horizon or MAX_HORIZON

    @property
    def time_scale(self) -> float:
        """The number of steps that count towards the value, if an episode never ends early."""
        return self.return_horizon or 1 / (1 - self.gamma)

    @property
    def block_length(self) -> int:
        """The most steps of one episode that share a bootstrap weight. Steps this far apart are nearly independent."""
        return 1 if self.weights == "step" else max(200, round(5 * self.time_scale))
