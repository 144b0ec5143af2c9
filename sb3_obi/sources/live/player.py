"""The one place where a policy acts in an env."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_obi.common.arrays import Array
from sb3_obi.common.sb3_internals import EnvStep
from sb3_obi.common.spaces import Batch, take
from sb3_obi.policies.base import Context, Memory, Policy
from sb3_obi.policies.sb3.model import ModelPolicy
from sb3_obi.sources.live.asking import has_attribute
from sb3_obi.sources.live.rounds import Round


def needs_masks(env: VecEnv, policies: Iterable[Policy]) -> bool:
    return any(policy.uses_masks for policy in policies) and has_attribute(env, "action_masks")


def steady(policy: Policy) -> AbstractContextManager[None]:
    """Within this, a model's layers are inspected once instead of at every step."""
    return policy.steady() if isinstance(policy, ModelPolicy) else nullcontext()


class Player:
    """Steps the envs of a vector together from a reset on, with one call of the policy for all of them.

    ``starts`` says which envs are at the start of an episode.

    :param masked: Ask the envs for their action masks before each step
    """

    def __init__(self, policy: Policy, env: VecEnv, masked: bool) -> None:
        self.policy, self.env, self.masked = policy, env, masked
        self.envs = np.arange(env.num_envs)
        self.starts = np.ones(env.num_envs, bool)
        self.memory: Memory = {}

    def step(
        self, seen: Batch, rng: np.random.Generator, round_: Round | None = None, ages: Array | None = None
    ) -> EnvStep:
        """:param round_: Its envs that have finished may need no action"""
        rows = self.envs if round_ is None else round_.acting
        masks = self._masks(rows) if self.masked else None
        allowed, ages = (None if each is None else each[rows] for each in (masks, ages))
        actions = self.policy.sample(
            take(seen, rows), rng, Context(allowed, rows, self.starts[rows], self.memory, ages)
        )
        actions = actions if round_ is None else round_.for_every_env(actions)
        # An env may change its action in place.
        shape = len(self.envs), *(self.env.action_space.shape or ())
        step = EnvStep(np.array(actions).reshape(shape), *self.env.step(actions), masks)
        self.starts = step.dones.copy()
        return step

    def _masks(self, rows: Array) -> Array:
        """An idle env may be in no state to answer, so it is taken to allow everything."""
        asked = np.stack(self.env.env_method("action_masks", indices=rows.tolist())).reshape(len(rows), -1)
        masks = np.ones((len(self.envs), asked.shape[1]), bool)
        masks[rows] = asked
        return masks
