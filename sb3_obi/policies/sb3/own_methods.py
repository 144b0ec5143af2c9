"""Run a customised model through its own methods, where its actions do not follow from its network's outputs."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sb3_obi.common import sb3_internals
from sb3_obi.common.arrays import Array
from sb3_obi.common.generators import global_generators_kept, next_global_draws
from sb3_obi.common.spaces import Batch, length, take
from sb3_obi.policies.base import Context
from sb3_obi.policies.sb3 import networks


@dataclass(frozen=True)
class OwnMethods:
    """Calls a model's own methods, and leaves the model and the global generators as they were.

    Observations are as the network takes them. Actions are (n, components), as the env gets them.

    :param as_in_training: Sample with the policy's ``forward``, as on-policy algorithms do, and not with ``predict``
    """

    model: Any
    as_in_training: bool = False

    def actions(self, observations: Batch, context: Context, deterministic: bool, seed: int = 0) -> Array:
        """Return the actions that the model takes when the global generators have this seed."""
        with self._calling(seed):
            if networks.is_recurrent(self.model.policy):
                return self._recurrent_actions(observations, context, deterministic)
            return np.concatenate([self._act(*part, deterministic) for part in self._passes(observations, context)])

    def draws_when_deterministic(self, observations: Batch, context: Context) -> bool:
        """Return whether the model draws random numbers even with ``deterministic=True``."""
        with self._calling(0):
            untouched = next_global_draws()
        with self._calling(0):
            self._act(observations, context, True)
            return next_global_draws() != untouched

    def output(self, observations: Batch, context: Context) -> networks.Output | None:
        """Return the parameters of the distribution that the model samples from, or None if they cannot be found.

        SB3's distribution object keeps the parameters of its last use. They are trusted only if that object, from the
        same seed, gives the very actions that the model took.
        """
        actor = getattr(self.model.policy, "actor", self.model.policy)
        outputs = []
        if networks.is_recurrent(actor) or not sb3_internals.has_usual_distribution(actor):
            return None
        for part in self._passes(observations, context):
            with self._calling(0):
                taken = self._act(*part, False)
            if not sb3_internals.has_parameters(actor.action_dist):
                return None
            with self._calling(0):
                drawn = self._executed(actor.action_dist.get_actions())
                if drawn.shape != taken.shape or not np.allclose(drawn, taken, atol=1e-6):
                    return None
                outputs.append(networks.read(actor, actor.action_dist))
        return networks.join(outputs)

    @contextmanager
    def _calling(self, seed: int) -> Iterator[None]:
        model, space = self.model, self.model.action_space
        # DQN explores by drawing from the action space's own generator, so it gets a copy of the space.
        model.action_space = copy.copy(space)
        model.action_space.seed(seed)
        try:
            with networks.evaluating(model.policy), global_generators_kept(seed):
                yield
        finally:
            model.action_space = space

    def _executed(self, actions: torch.Tensor) -> Array:
        return sb3_internals.as_executed(self.model, actions.cpu().numpy()).reshape(len(actions), -1)

    def _act(self, observations: Batch, context: Context, deterministic: bool) -> Array:
        network, masks = self.model.policy, context.action_masks
        keywords = {"action_masks": masks} if masks is not None and networks.takes_masks(self.model) else {}
        if self.as_in_training and not deterministic:
            inputs = networks.to_tensors(observations, network.observation_space, network.device)
            return self._executed(network(inputs, **keywords)[0])
        actions = self.model.predict(observations, deterministic=deterministic, **keywords)[0]
        return np.reshape(actions, (length(observations), -1))

    def _recurrent_actions(self, observations: Batch, context: Context, deterministic: bool) -> Array:
        if context.env_indices is None or context.episode_starts is None:
            raise ValueError(networks.NEEDS_EPISODE)
        if self.as_in_training and not sb3_internals.is_stock(self.model.policy.forward):
            raise ValueError("a recurrent policy's own forward() cannot be rolled out; evaluate 'greedy' instead")
        actions = []
        for row, (env, starts) in enumerate(zip(context.env_indices.tolist(), context.episode_starts, strict=True)):
            state = None if starts else context.memory.get(env)
            action, context.memory[env] = self.model.predict(
                take(observations, [row]), state, np.array([starts]), deterministic
            )
            actions.append(np.ravel(action))
        return np.array(actions)

    def _passes(self, observations: Batch, context: Context) -> Iterator[tuple[Batch, Context]]:
        for rows in networks.passes(observations, self.model.observation_space):
            masks = None if context.action_masks is None else context.action_masks[rows]
            yield take(observations, rows), Context(masks)
