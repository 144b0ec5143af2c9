"""Follow each env's episodes through a stream of steps."""

import math
import zlib
from dataclasses import replace

import numpy as np

from sb3_obi.common.arrays import Array, Arrays, compiled, read_only
from sb3_obi.core.settings import Settings
from sb3_obi.core.stream.balance import LengthsByEnv
from sb3_obi.core.stream.endings import Endings
from sb3_obi.core.stream.transitions import GROUPED, Steps

_BETWEEN_EPISODES, _RUNNING, _START_UNSEEN = 0, 1, 2
OUT_OF_ORDER = (
    "Many steps do not begin where the one before ended, so the episodes' starts are unknown. "
    "Give the rows in time order, with env_indices if several envs are interleaved."
)
_DIGESTED_STEPS = 4096
"""Two streams that agree for this long are taken to be the same data."""
_MOST_BREAKS = 0.02
"""The share of steps that may fail to follow from the one before, as after a gap. A shuffled log has far more."""
_MOST_GROUPS = 5000
"""Only the largest groups' sizes are kept, because the many small ones hardly affect an interval."""
_STATUS, _TIME, _ID, _EXPECTED, _BLOCK, _BLOCK_AGE = range(6)


class Episodes:
    """Gives each step its age within its episode, and its block. The steps of a block share their bootstrap weights."""

    def __init__(self) -> None:
        self.envs = np.zeros((0, 6), np.int64)
        self.returns = np.zeros((0, 2))
        self.status_of_new_envs = _BETWEEN_EPISODES
        self.n_steps = self.n_blocks = self.n_blocks_forgotten = self.n_breaks = 0
        self.lowest_return, self.highest_return = math.inf, -math.inf
        self.endings = Endings()
        self.groups: Array = np.zeros(0, np.int64)
        self.group_sizes: Array = np.zeros(0)
        # The checksum identifies the data in any order. The digest identifies a stream by how it began.
        self.checksum = self.digest = 0

    @property
    def n_effective(self) -> float:
        """The effective number of independent blocks, or of groups. Groups of unequal size count for fewer."""
        grouped = self.n_steps**2 / (self.group_sizes @ self.group_sizes) if len(self.groups) else math.inf
        return float(min(grouped, self.n_blocks - self.n_blocks_forgotten))

    @property
    def has_data(self) -> bool:
        return self.n_steps > self.endings.n_left_out

    @property
    def out_of_order(self) -> bool:
        """Whether so many steps do not follow from the one before that the episodes cannot be told."""
        return self.n_breaks > max(_MOST_BREAKS * self.n_steps, 2 * len(self.envs))

    def restart(self, mid_episode: bool) -> None:
        """End every running episode. The next steps begin new ones, unless ``mid_episode``."""
        self.status_of_new_envs = self.envs[:, _STATUS] = _START_UNSEEN if mid_episode else _BETWEEN_EPISODES

    def forget_all_but(self, steps: Steps) -> None:
        """Count only these steps' blocks from now on, as the earlier steps have been dropped."""
        self.n_blocks_forgotten = self.n_blocks - len(np.unique(steps.blocks))
        self.lowest_return, self.highest_return = math.inf, -math.inf

    def follow(self, steps: Steps, settings: Settings) -> Steps:
        """Give the steps with their ages and blocks, less any that an old ``done`` flag makes unusable."""
        envs = read_only(steps.envs)
        missing = int(envs.max()) + 1 - len(self.envs)
        if missing > 0:
            self.envs = np.pad(self.envs, ((0, missing), (0, 0)))
            self.envs[-missing:, _STATUS] = self.status_of_new_envs
            self.returns = np.pad(self.returns, ((0, missing), (0, 0)))
        times, blocks = np.empty(len(steps), np.int64), np.empty(len(steps), np.int64)
        links = (_checksums(steps.observations), _checksums(steps.next_observations))
        columns = (steps.episode_ids, *links, steps.rewards, steps.terminated, steps.truncated)
        columns_in = (envs, *map(read_only, columns))
        columns_out = (times, blocks)
        numbering = (settings.block_length, self.n_blocks, self.n_steps if settings.scheme.is_path else -1)
        self.n_blocks, breaks, low, high = _follow(
            self.envs, self.returns, columns_in, columns_out, float(settings.gamma), numbering
        )
        if self.n_steps < _DIGESTED_STEPS:
            parts = (*links, _checksums(steps.actions), steps.rewards.view(np.int64))
            rows = np.array([part[: _DIGESTED_STEPS - self.n_steps] for part in parts]).T
            self.digest = zlib.crc32(rows.tobytes(), self.digest)
        self.n_steps += len(steps)
        self.n_breaks += breaks
        self.lowest_return = min(self.lowest_return, low)
        self.highest_return = max(self.highest_return, high)
        if steps.blocks[0] >= GROUPED:
            blocks = steps.blocks
            self._count_groups(blocks, np.ones(len(blocks)))
        self.checksum = (self.checksum + int(links[0].sum()) + int(np.count_nonzero(steps.terminated)) * 2**32) % 2**64
        return self.endings.settle(replace(steps, envs=envs, times=times, blocks=blocks), settings)

    def _count_groups(self, groups: Array, sizes: Array) -> None:
        groups, position = np.unique(np.append(self.groups, groups), return_inverse=True)
        sizes = np.bincount(position, np.append(self.group_sizes, sizes))
        largest = np.argsort(-sizes, kind="stable")[:_MOST_GROUPS]
        self.groups, self.group_sizes = groups[largest], sizes[largest]

    def detach(self, keep_groups: bool) -> None:
        """Forget the episodes under way. The groups get random names, unless other streams may share them."""
        self.envs, self.returns, self.status_of_new_envs = self.envs[:0], self.returns[:0], _BETWEEN_EPISODES
        self.endings.by_env = LengthsByEnv()
        if not keep_groups:
            self.groups = np.random.default_rng(self.digest).integers(GROUPED, size=len(self.groups))

    def absorb(self, other: "Episodes") -> None:
        """Add the totals of another stream."""
        self.n_steps, self.n_blocks = self.n_steps + other.n_steps, self.n_blocks + other.n_blocks
        self.n_breaks += other.n_breaks
        self.n_blocks_forgotten += other.n_blocks_forgotten
        self.endings.absorb(other.endings)
        self.lowest_return = min(self.lowest_return, other.lowest_return)
        self.highest_return = max(self.highest_return, other.highest_return)
        self.checksum, self.digest = (self.checksum + other.checksum) % 2**64, self.digest ^ other.digest
        if len(other.groups):
            self._count_groups(other.groups, other.group_sizes)


def _checksums(packed: Array) -> Array:
    """Give each row a number that is equal for equal rows."""
    if packed.ndim == 1 and packed.dtype == np.int64:
        return packed
    raw = np.ascontiguousarray(packed).reshape(len(packed), -1).view(np.uint8)
    return np.asarray(np.einsum("ij->i", raw.view(f"i{math.gcd(raw.shape[1], 8)}"), dtype=np.int64))


@compiled
def _follow(
    envs: Array, returns: Array, columns: Arrays, results: Arrays, gamma: float, numbering: tuple[int, int, int]
) -> tuple[int, int, float, float]:
    env_of_step, ids, here, there, rewards, terminated, truncated = columns
    times, blocks = results
    # Blocks are numbered in turn, or given ``n_before``, by where in the stream they begin.
    block_length, n_blocks, n_before = numbering
    breaks, low, high = 0, np.inf, -np.inf
    for i in range(len(rewards)):
        e = np.uint64(env_of_step[i])
        # Within a run of one env, no step waits for memory.
        if i == 0 or env_of_step[i] != env_of_step[i - 1]:
            status, time, episode, expected = envs[e, _STATUS], envs[e, _TIME], envs[e, _ID], envs[e, _EXPECTED]
            block, block_age, total, discount = envs[e, _BLOCK], envs[e, _BLOCK_AGE], returns[e, 0], returns[e, 1]
        if status == _RUNNING and ids[i] != episode:
            status = _BETWEEN_EPISODES
        elif status == _RUNNING and here[i] != expected:
            # This step does not follow from the last, so how far into its episode it lies is unknown.
            breaks += 1
            time = -1
        if status != _RUNNING:
            time = 0 if status == _BETWEEN_EPISODES else -1
            block_age, total, discount = block_length, 0.0, 1.0
        if block_age >= block_length:
            block, block_age = n_blocks if n_before < 0 else n_before + i, 0
            n_blocks += 1
        times[i], blocks[i] = time, block

        total += discount * rewards[i]
        discount *= gamma if discount > 1e-30 else 0.0
        if terminated[i]:
            low, high = min(low, total), max(high, total)
        status = _BETWEEN_EPISODES if terminated[i] or truncated[i] else _RUNNING
        time, block_age, episode, expected = time + (time >= 0), block_age + 1, ids[i], there[i]
        if i + 1 == len(rewards) or env_of_step[i + 1] != env_of_step[i]:
            envs[e, _STATUS], envs[e, _TIME], envs[e, _ID], envs[e, _EXPECTED] = status, time, episode, expected
            envs[e, _BLOCK], envs[e, _BLOCK_AGE], returns[e, 0], returns[e, 1] = block, block_age, total, discount
    return n_blocks, breaks, low, high


@compiled
def episode_numbers(envs: Array, times: Array) -> Array:
    """Number the episodes that begin within these steps, from 0. Steps of any other get −1."""
    current = np.full(envs.max() + 1, -1)
    numbers = np.empty(len(envs), np.int64)
    n_episodes = 0
    for i in range(len(envs)):
        if times[i] <= 0:
            current[envs[i]] = n_episodes if times[i] == 0 else -1
            n_episodes += times[i] == 0
        numbers[i] = current[envs[i]]
    return numbers


@compiled
def previous_rows(envs: Array, times: Array) -> Array:
    """Give each step the row of the one before it in its episode, or −1."""
    latest, previous = np.full(envs.max() + 1, -1), np.full(len(envs), -1)
    for i in range(len(envs)):
        if times[i] > 0:
            previous[i] = latest[envs[i]]
        latest[envs[i]] = i
    return previous


@compiled
def sums_before(values: Array, groups: Array) -> Array:
    """Give each row the sum of the earlier ``values`` in its group."""
    running, sums = np.zeros(groups.max() + 1), np.empty(len(values))
    for i in range(len(values)):
        sums[i] = running[groups[i]]
        running[groups[i]] += values[i]
    return sums
