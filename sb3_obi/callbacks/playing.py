"""Let the callback's targets play. The same episodes give each one's value and its return."""

from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.callbacks.budget import Lengths
from sb3_obi.common.generators import global_generators_kept
from sb3_obi.core.estimate import PLAYED, Estimate
from sb3_obi.core.settings import Settings
from sb3_obi.core.stream.transitions import Transitions
from sb3_obi.estimators.scores.return_recorder import ReturnRecorder
from sb3_obi.evaluator.evaluator import Evaluator
from sb3_obi.policies.base import Policy
from sb3_obi.runs.feeds import seeded_returns, with_returns
from sb3_obi.sources.live import environments, raw
from sb3_obi.sources.live.copies.copying import EnvMaker
from sb3_obi.sources.live.monitored import MonitorView
from sb3_obi.sources.live.rollout import longest_episode, needs_masks, play_round, roll_out
from sb3_obi.sources.live.rounds import MOST_EPISODES, Rounds, first_seed

_OF_OWN_EPISODES = {"trained_on_data": False, "estimator": "scores", "markov": False, "history_bytes": 2**22}
"""The settings for played episodes. Nothing was learnt from them, they need no assumption, and none is read again."""


@dataclass
class Outcome:
    """What came of playing. ``errors`` gives the cause for each target that could not play."""

    estimates: list[Estimate] = field(default_factory=list)
    lengths: dict[str, Lengths] = field(default_factory=dict)
    n_episodes: dict[str, int] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    def in_place_of(self, estimate: Estimate) -> Estimate:
        """Give the played estimate that matches this one from training, unless that would lose a band."""
        for played in self.estimates:
            is_match = (played.target, played.metric) == (estimate.target, estimate.metric)
            if is_match and (played.bounded or not estimate.bounded):
                return replace(played, timestep=estimate.timestep)
        if estimate.target in self.errors and not estimate.bounded:
            note = f"No estimate could be made: {self.errors[estimate.target]}"
            return estimate.restated(fit=estimate.fit.refusing(note))
        return estimate


@dataclass(frozen=True)
class Playing:
    """The episodes to play for one report, as a job that can be sent to another process.

    All targets play from the same seeds.

    :param measures: For each target, the settings of each estimate that is wanted, with the return's last
    :param in_rounds: Play whole episodes, until either limit is met. Otherwise play for exactly ``n_steps``
    :param longest: The steps after which an episode is cut short
    """

    policies: dict[str, Policy]
    measures: dict[str, list[Settings]]
    env: VecEnv | EnvMaker
    seed: int
    longest: float
    n_steps: int
    in_rounds: bool
    n_episodes: int = MOST_EPISODES

    def run(self) -> Outcome:
        """Let each target play. An error goes into the outcome, so it stops neither the others nor training."""
        outcome = Outcome()
        try:
            with global_generators_kept(first_seed(self.seed)), self._opened() as env:
                for name in self.policies:
                    try:
                        self._play(name, env, outcome)
                    except Exception as error:
                        outcome.errors[name] = str(error)
        except Exception as error:
            outcome.errors = dict.fromkeys(self.policies, str(error))
        return outcome

    def _opened(self) -> "closing[VecEnv] | nullcontext[VecEnv]":
        return nullcontext(self.env) if isinstance(self.env, VecEnv) else closing(self.env())

    def _play(self, name: str, env: VecEnv, outcome: Outcome) -> None:
        problem = raw.observation_space(env), env.action_space, {name: self.policies[name]}
        changes: dict[str, Any] = _OF_OWN_EPISODES | {"seed": self.seed}
        evaluators = [Evaluator(*problem, **vars(settings) | changes) for settings in self.measures[name]]
        for evaluator in evaluators:
            evaluator.return_recorder = ReturnRecorder(evaluator.settings)
        first = evaluators[0]
        longest = min(max(longest_episode(env, each.settings) for each in evaluators), self.longest)
        most_steps = n_rounds = 0
        with closing(self._stretches(self.policies[name], env, first.settings, longest)) as stretches:
            for batches in stretches:
                most_steps, n_rounds = max(most_steps, _feed(evaluators, batches, env)), n_rounds + 1
                if first.n_transitions >= self.n_steps:
                    break
        n_episodes = min(n_rounds * env.num_envs, self.n_episodes) if self.in_rounds else None
        outcome.estimates += [self._estimate(name, evaluator, env, n_episodes) for evaluator in evaluators]
        if n_episodes:
            outcome.lengths[name] = Lengths(first.n_transitions / n_episodes, most_steps)
            outcome.n_episodes[name] = n_episodes

    def _stretches(
        self, policy: Policy, env: VecEnv, settings: Settings, longest: float
    ) -> Generator[Iterator[Transitions], None, None]:
        """Play, and give the batches of steps that follow each reset of the whole vector."""
        masked = needs_masks(env, [policy])
        if not self.in_rounds:
            rng = np.random.default_rng([self.seed, 1])
            yield roll_out(policy, env, self.n_steps, settings, rng, scored=False, masked=masked, longest=longest)
            return
        with Rounds(env, longest) as rounds:
            for round_ in rounds.over(range(first_seed(self.seed), first_seed(self.seed) + self.n_episodes)):
                yield play_round(policy, round_, settings, scored=False, masked=masked)

    def _estimate(self, name: str, evaluator: Evaluator, env: VecEnv, n_episodes: int | None) -> Estimate:
        returns = seeded_returns(evaluator, name, env, n_episodes, first_seed(self.seed))
        scored = evaluator.report([name])[name]
        estimate = with_returns(scored, returns, n_episodes, evaluator)
        n_played = n_episodes or evaluator.storage.episodes.endings.n_finished
        diagnostics = scored.diagnostics | estimate.diagnostics | {PLAYED: n_played}
        estimate = estimate.restated(fit=replace(estimate.fit, diagnostics=diagnostics))
        return estimate.remarking(environments.reward_caveat(env, evaluator.settings.metric))


def _feed(evaluators: list[Evaluator], batches: Iterator[Transitions], env: VecEnv) -> int:
    """Feed these batches to the evaluators, and give the most steps that any one env took."""
    view, n_steps = MonitorView(env), np.zeros(env.num_envs, np.int64)
    for evaluator in evaluators:
        evaluator.restart()
    for batch in batches:
        evaluators[0].update(batch, on_policy=True)
        for of_return in evaluators[1:]:
            of_return.update(view(batch), on_policy=True)
        n_steps += np.bincount(np.asarray(batch.env_indices), minlength=env.num_envs)
    return int(n_steps.max())
