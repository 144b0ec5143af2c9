"""Read a Minari dataset as a log."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Space, map_batch
from sb3_obi.core.stream.transitions import Transitions, log_of_probabilities
from sb3_obi.sources.logs.base import Log


def minari_log(dataset: Any) -> Log:
    """Opens a Minari dataset as a log, with one batch for each episode."""

    def batches(observation_space: Space, action_space: Space) -> Iterator[Transitions]:
        for episode in dataset.iterate_episodes():
            if not len(episode):
                continue
            try:
                transitions = Transitions(
                    observations=map_batch(lambda part: part[:-1], episode.observations),
                    actions=episode.actions,
                    rewards=episode.rewards,
                    next_observations=map_batch(lambda part: part[1:], episode.observations),
                    terminated=episode.terminations,
                    truncated=np.append(episode.truncations[:-1], True),
                    behavior_log_probs=_log_probs(episode, action_space),
                    infos=_infos(episode),
                    from_a_file=True,
                )
                transitions.checked(observation_space, action_space)
            except ValueError as error:
                raise ValueError(f"episode {episode.id} of {dataset.id}: {error}") from error
            yield transitions

    for space in (dataset.observation_space, dataset.action_space):
        spaces.check_supported("the dataset", space)
    limit = None if dataset.env_spec is None else dataset.env_spec.max_episode_steps
    return Log(batches, (dataset.observation_space, dataset.action_space), int(dataset.total_steps), limit)


def _infos(episode: Any) -> Any:
    """Returns an episode's infos with one entry for each step, without any first entry from ``reset``."""
    return map_batch(lambda column: np.asarray(column)[-len(episode) :], episode.infos or {})


def _log_probs(episode: Any, action_space: Space) -> Array | None:
    """Returns the log-probabilities of an episode's actions, or None if it has no ``action_prob``."""
    probabilities = (episode.infos or {}).get("action_prob")
    if probabilities is None:
        return None
    if len(probabilities) not in (len(episode), len(episode) + 1):
        raise ValueError(f"action_prob has {len(probabilities)} entries for {len(episode)} steps")
    return log_of_probabilities(_infos(episode)["action_prob"], action_space)
