"""Read an SB3 replay buffer as a log."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Batch, Space, map_batch
from sb3_obi.core.stream.transitions import Transitions
from sb3_obi.policies.distributions import Bounds
from sb3_obi.sources.logs.base import BATCH_BYTES, BATCH_ROWS, Log

_NO_TIMEOUTS = "This buffer does not record timeouts, so a time limit cannot be told from an ending."


def replay_buffer_log(buffer: Any) -> Log:
    """Opens a replay buffer as a log, from its oldest step to its newest."""
    shared = buffer.optimize_memory_usage
    # Where observations and their successors share an array, the oldest observation has been overwritten.
    oldest, n_steps = (buffer.pos + shared, buffer.buffer_size - shared) if buffer.full else (0, buffer.pos)
    n_envs = buffer.n_envs

    def rows(column: Batch, steps: Array) -> Batch:
        """Returns these steps of a column, with a row for each step and env."""
        return map_batch(lambda array: array[steps % buffer.buffer_size].reshape(-1, *array.shape[2:]), column)

    def batches(observation_space: Space, action_space: Space) -> Iterator[Transitions]:
        size = max(1, min(BATCH_ROWS, BATCH_BYTES // spaces.row_bytes(observation_space)) // n_envs)
        for first in range(oldest, oldest + n_steps, size):
            steps = np.arange(first, min(first + size, oldest + n_steps))
            actions = rows(buffer.actions, steps)
            if isinstance(action_space, Box):
                # Off-policy algorithms store actions on the [−1, 1] scale.
                actions = Bounds.of(action_space).from_unit(actions)
            done, timeout = rows(buffer.dones, steps) > 0, rows(buffer.timeouts, steps) > 0
            here = rows(buffer.observations, steps)
            there = rows(buffer.observations if shared else buffer.next_observations, steps + shared)
            if shared:
                # The next episode's first observation has overwritten each last one.
                there[done] = here[done]
            yield Transitions(
                observations=here,
                actions=actions.reshape(len(done), *action_space.shape or ()),
                rewards=rows(buffer.rewards, steps),
                next_observations=there,
                terminated=done & ~timeout,
                truncated=done & timeout,
                next_unknown=done if shared else None,
                one_flag=not buffer.handle_timeout_termination,
                remarks=() if buffer.handle_timeout_termination else (_NO_TIMEOUTS,),
                env_indices=np.arange(len(done)) % n_envs,
            )

    return Log(
        batches,
        spaces=(buffer.observation_space, buffer.action_space),
        n_rows=n_steps * n_envs,
        mid_episode=bool(buffer.full),
    )
