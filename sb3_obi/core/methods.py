"""The TD methods, each as a function from transitions to LSA observations.

With ``v = φ − γφ′`` and ``δ = r − vᵀθ``. The gradient methods (Sutton et al., 2008 and 2009) solve for the
stacked ``(θ, y)``, and step ``y`` by κ times as much.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sb3_obi.common.arrays import Array, compiled, read_only
from sb3_obi.lsa.observations import Observations, Rows

THETA, Y = 0, 1


@dataclass(frozen=True)
class Sample:
    """A batch of transitions in terms of features.

    :param discount: γ, or 0 at a termination
    :param ratio: The importance ratio ρ
    """

    phi: Rows
    next_phi: Rows
    reward: Array
    discount: Array
    ratio: Array

    @property
    def difference(self) -> Rows:
        """The vectors ``v = φ − γφ′``."""
        return self.next_phi * -self.discount + self.phi


def td(s: Sample, kappa: float = 1.0) -> Observations:
    """Return the observations of TD(0), whose step is ``Δθ = ρδφ``."""
    return Observations(u=(s.phi * s.ratio,), v=(s.difference,), r=s.reward)


def td_lambda(s: Sample, traces: Rows) -> Observations:
    """Return the observations of TD(λ), whose step is ``Δθ = δz`` for the trace z."""
    return Observations(u=(traces,), v=(s.difference,), r=s.reward)


def eligibility_traces(last: Array, phi: Rows, ratios: Array, envs: Array, decays: Array, ends: Array) -> Rows:
    """Return each step's trace, ``z ← ρ(γλz + φ)``, which is cleared between episodes.

    :param last: Each env's latest trace. It is updated in place
    """
    traces = np.array(phi.values) if phi.indices is None else phi.matrix().toarray()
    _accumulate(last, traces, read_only(ratios), read_only(envs), read_only(decays), read_only(ends))
    return Rows.dense(traces)


@compiled
def _accumulate(last: Array, traces: Array, ratios: Array, envs: Array, decays: Array, ends: Array) -> None:
    for t in range(len(traces)):
        for i in range(traces.shape[1]):
            traces[t, i] = ratios[t] * (decays[t] * last[envs[t], i] + traces[t, i])
            # A trace is cleared before it decays to a denormal number, as arithmetic on those is slow.
            last[envs[t], i] = 0.0 if ends[t] or abs(traces[t, i]) < 1e-100 else traces[t, i]


def tdc(s: Sample, kappa: float) -> Observations:
    """Return the observations of TDC, whose steps are ``Δθ = ρ(δφ − γφ′ φᵀy)`` and ``Δy = κ(ρδ − φᵀy)φ``."""
    phi_y = s.phi.stacked(Y)
    return Observations(
        u=(
            (s.phi.stacked(THETA) + phi_y * kappa) * s.ratio,
            s.next_phi.stacked(THETA) * (s.discount * s.ratio) + phi_y * kappa,
        ),
        v=(s.difference.stacked(THETA), phi_y),
        r=s.reward,
    )


def gtd1(s: Sample, kappa: float) -> Observations:
    """Return the observations of GTD1, whose steps are ``Δθ = ρv φᵀy`` and ``Δy = κ(ρδφ − y)``."""
    phi_y, difference = s.phi.stacked(Y), s.difference.stacked(THETA)
    return Observations(
        u=(phi_y * (kappa * s.ratio), difference * -s.ratio),
        v=(difference, phi_y),
        r=s.reward,
        diagonal=np.repeat([0.0, kappa], s.phi.dim),
    )


def gtd2(s: Sample, kappa: float) -> Observations:
    """Return the observations of GTD2, whose steps are ``Δθ = ρv φᵀy`` and ``Δy = κ(ρδ − φᵀy)φ``."""
    phi_y = s.phi.stacked(Y)
    difference = s.difference.stacked(THETA) * s.ratio
    return Observations(u=(phi_y * kappa, difference * -1.0), v=(difference + phi_y, phi_y), r=s.ratio * s.reward)


METHODS: dict[str, Callable[[Sample, float], Observations]] = {"td": td, "tdc": tdc, "gtd1": gtd1, "gtd2": gtd2}
