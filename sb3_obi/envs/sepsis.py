"""The sepsis simulator as a Gymnasium environment."""

from functools import cache
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from sb3_obi.common.arrays import Array, check_real
from sb3_obi.envs import sepsis_model as model
from sb3_obi.envs.sepsis_model import N_ACTIONS, N_STATES, Treatment

Table = dict[int, dict[int, list[tuple[float, int, float, bool]]]]

_VITALS = {
    "heart rate": ("low", "normal", "high"),
    "blood pressure": ("low", "normal", "high"),
    "oxygen": ("low", "normal"),
    "glucose": ("very low", "low", "normal", "high", "very high"),
}


@cache
def _table(diabetic: bool, corrected_glucose: bool) -> Table:
    """Return the toy-text table ``P`` for patients with or without diabetes. Diabetic states come after the rest."""
    chances = model.transition_probabilities(diabetic, corrected_glucose)
    rewards = model.arrival_rewards().tolist()
    first = N_STATES * diabetic

    def outcomes(state: int, action: int) -> list[tuple[float, int, float, bool]]:
        if rewards[state]:
            return [(1.0, first + state, 0.0, True)]
        row = chances[state, action]
        return [(float(row[s]), first + s, rewards[s], bool(rewards[s])) for s in row.nonzero()[0].tolist()]

    return {first + s: {a: outcomes(s, a) for a in range(N_ACTIONS)} for s in range(N_STATES)}


def _describe(treatment: Treatment) -> str:
    return " + ".join(name for name, on in treatment._asdict().items() if on) or "no treatment"


def _picture(state: int) -> Array:
    """Draw a state: a column for each vital sign, green or red at its level, and a blue cell for each treatment."""
    cells = np.full((5, len(model.LEVELS), 3), 235, np.uint8)
    levels = np.unravel_index(state, model.LEVELS)
    for column, (level, normal) in enumerate(zip(levels, model.NORMAL_VITALS, strict=False)):
        cells[2 + normal - level, column] = (40, 160, 80) if level == normal else (210, 50, 50)
    cells[2, 4:][np.array(levels[4:], bool)] = (50, 100, 210)
    return cells.repeat(32, axis=0).repeat(32, axis=1)


class SepsisEnv(gym.Env[int, int]):
    """The sepsis simulator of Oberst and Sontag (ICML 2019). It is a benchmark, and not a clinical model.

    **Observations**: heart rate (3 levels), blood pressure (3), oxygen (2), glucose (5), and flags for
    antibiotics, vasopressors and ventilation, as one row-major index below 720.

    **Actions**: ``4·antibiotics + 2·ventilation + vasopressors``.

    **Rewards and ending**: three abnormal vital signs are death, −1. None, with no treatment on, is
    discharge, +1. Every other step gives 0.

    **Tables**: ``P`` and ``initial_state_distrib`` are laid out as in Gymnasium's toy-text environments.
    They index the full state, whose leading digit is diabetes; ``observation_of_state`` maps it to what
    the agent sees.

    :param p_diabetes: The chance that a patient has diabetes. The original study uses 0.2
    :param observe_diabetes: Show diabetes as the leading digit of 1,440 observations
    :param corrected_glucose: Use the authors' later correction of the upward glucose drift
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["ansi", "human", "rgb_array"], "render_fps": 4}  # type: ignore[misc]

    def __init__(
        self,
        render_mode: str | None = None,
        p_diabetes: float = 0.0,
        observe_diabetes: bool = False,
        corrected_glucose: bool = False,
    ) -> None:
        check_real("p_diabetes", p_diabetes, lambda x: 0 <= x <= 1, "from 0 to 1")
        self.render_mode = render_mode
        n_observations = N_STATES * (1 + observe_diabetes)
        self.observation_space = gym.spaces.Discrete(n_observations)  # type: ignore[assignment]
        self.action_space = gym.spaces.Discrete(N_ACTIONS)  # type: ignore[assignment]

        shares = {False: 1 - p_diabetes, True: p_diabetes} if p_diabetes or observe_diabetes else {False: 1}
        self.P: Table = {}
        for diabetic in shares:
            self.P |= _table(diabetic, corrected_glucose)
        starts = [share * model.start_probabilities(diabetic) for diabetic, share in shares.items()]
        self.initial_state_distrib = np.concatenate(starts)
        self.observation_of_state = np.arange(len(self.P)) % n_observations
        self.s = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        return self._arrive(int(self.np_random.choice(len(self.P), p=self.initial_state_distrib))), {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        draw = self.np_random.random()
        for outcome in self.P[self.s][int(action)]:
            draw -= outcome[0]
            if draw < 0:
                break
        _, state, reward, terminated = outcome
        return self._arrive(state), reward, terminated, False, {}

    def _arrive(self, state: int) -> int:
        """Move to this full state, and return what the agent sees of it."""
        self.s = state
        if self.render_mode == "human":
            self.render()
        return int(self.observation_of_state[state])

    def render(self) -> Any:
        if self.render_mode == "rgb_array":
            return _picture(self.s % N_STATES)
        text = self.state_name(int(self.observation_of_state[self.s]))
        text += {-1: " (died)", 0: "", 1: " (discharged)"}[model.arrival_rewards()[self.s % N_STATES]]
        if self.render_mode == "human":
            print(text)
        return text if self.render_mode == "ansi" else None

    @staticmethod
    def state_name(state: int) -> str:
        """Describe an observation in words."""
        diabetic, *levels = np.unravel_index(state, (2, *model.LEVELS))
        vitals = [f"{vital} {names[level]}" for (vital, names), level in zip(_VITALS.items(), levels, strict=False)]
        treatment = _describe(Treatment(*map(bool, levels[4:])))
        return f"{'diabetic, ' if diabetic else ''}{', '.join(vitals)}; {treatment}"

    @staticmethod
    def action_name(action: int) -> str:
        """Name the treatments that an action gives."""
        return _describe(Treatment.from_action(action))
