"""Find the VecNormalize statistics that a model was trained with. Loading their file runs code from it."""

import os
import pickle
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_obi.common import sb3_internals
from sb3_obi.common.spaces import Batch, map_batch
from sb3_obi.policies.sb3.loading import AnyPath
from sb3_obi.policies.sb3.normalization import Normalizer, moments_of, part, parts
from sb3_obi.policies.sb3.zoo import ZooRun

_FEW_STEPS = 1000
"""Statistics from fewer steps than this may come from an evaluation, and not from a model's training."""
_FEW_RESETS = 8
"""Each ``learn()`` resets the env, which adds to VecNormalize's count. Up to this many resets are allowed for."""


def load_statistics(path: AnyPath) -> VecNormalize:
    """Load a file that ``VecNormalize.save`` wrote."""
    try:
        wrapper = pickle.loads(Path(path).read_bytes())
    except (OSError, pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"vec_normalize: cannot read {os.fspath(path)!r} ({error})") from error
    if not isinstance(wrapper, VecNormalize):
        raise ValueError(f"vec_normalize: {os.fspath(path)!r} was not written by VecNormalize.save")
    return wrapper


def is_fresh(wrapper: VecNormalize, model: BaseAlgorithm) -> bool:
    """Return whether a VecNormalize has seen no steps, or too few for its statistics to be this model's."""
    return any(
        (not each.mean.any() and (each.var == 1).all()) or 1 <= each.count < min(_FEW_STEPS, model.num_timesteps / 2)
        for each in moments_of(wrapper).values()
    )


def training_statistics(
    model: BaseAlgorithm, path: AnyPath | None, run: ZooRun | None, of_env: VecNormalize | None
) -> VecNormalize | None:
    """Return the VecNormalize of a model that has lost its training env, or None if it had none.

    A file beside the model is used if it can be shown to be the model's. Failing that, ``of_env`` is used, which is
    that of the env in which the model is to be evaluated. It is an error if the model needs statistics and none fit.
    """
    normalized = _was_normalized(model)
    if normalized is None and run is not None:
        normalized = run.normalizes
    if normalized is False:
        return None
    doubts = []
    for file, named in () if path is None else _files_beside(Path(path), run):
        wrapper = load_statistics(file)
        scales_nothing = run is not None and file.parent == run.folder and not wrapper.norm_obs
        if named or _explains(wrapper, model) or (normalized and (scales_nothing or _in_step(wrapper, model))):
            return wrapper
        if normalized or _may_explain(wrapper, model):
            doubts.append(f" {file} was saved at another time, or with another model.")
    if of_env is not None and not is_fresh(of_env, model):
        return of_env
    if normalized or doubts:
        fresh = "" if of_env is None else " The env's own VecNormalize has learnt none yet."
        raise ValueError(
            f"this model {'was' if normalized else 'may have been'} trained under VecNormalize, whose statistics are "
            f"not saved with it.{''.join(doubts)}{fresh} Pass ModelPolicy(model, vec_normalize=path) or "
            "--vec-normalize, or vec_normalize=False if its observations were not scaled"
        )
    return None


def _was_normalized(model: BaseAlgorithm) -> bool | None:
    """Return whether a model was trained under VecNormalize, or None if the model does not show.

    A model saves its last observation, both as it saw it and raw. On-policy algorithms have the raw one only under
    VecNormalize. Off-policy ones always have it, so there the sign is a last observation that the env could not give.
    """
    raw = sb3_internals.observations_before_normalizing(model)
    seen = sb3_internals.last_observations(model)
    boxes = {key: box for key, box in parts(model.observation_space).items() if isinstance(box, spaces.Box)}
    if raw is None:
        return False if model.num_timesteps else None
    for key, box in () if seen is None else boxes.items():
        before, after = part(raw, key), part(seen, key)
        if before.dtype != after.dtype or (all(map(box.contains, before)) and not all(map(box.contains, after))):
            return True
    # Scaling would have turned integer observations into floats.
    if all(box.dtype.kind != "f" for box in boxes.values()) and (seen is not None or not boxes):
        return False
    return None if isinstance(model, OffPolicyAlgorithm) else True


def _files_beside(path: Path, run: ZooRun | None) -> Iterator[tuple[Path, bool]]:
    """Yield each file of statistics near a model, and whether it is named after the model, as by CheckpointCallback."""
    folder, stem = path.parent, path.name.removesuffix(".zip")
    checkpoint = re.sub(r"(_\d+_steps)$", r"_vecnormalize\1", stem)
    files = {folder / (f"{stem}_vecnormalize.pkl" if checkpoint == stem else f"{checkpoint}.pkl"): True}
    files |= {each / "vecnormalize.pkl": False for each in (folder / stem, folder, run.folder if run else folder)}
    return ((file, named) for file, named in files.items() if file.is_file())


def _explains(wrapper: VecNormalize, model: BaseAlgorithm) -> bool:
    """Return whether a VecNormalize reproduces the model's last observation.

    If the two were saved by a callback, the wrapper is one step ahead, so its previous statistics are tried too.
    """
    raw = sb3_internals.observations_before_normalizing(model)
    seen = sb3_internals.last_observations(model)
    if seen is None or not _is_same_shape(wrapper.old_obs, raw):
        return False
    now = Normalizer.of(wrapper)
    # Take the last batch of observations out of the running moments.
    earlier = {}
    for key, moments in moments_of(wrapper).items():
        last = part(wrapper.old_obs, key).astype(float) * wrapper.training
        count = max(moments.count - len(last) * wrapper.training, 1e-4)
        mean = (moments.count * moments.mean - last.sum(axis=0)) / count
        squares = (moments.count * (moments.var + moments.mean**2) - (last**2).sum(axis=0)) / count
        earlier[key] = mean, np.sqrt(np.maximum(squares - mean**2, 0) + wrapper.epsilon)
    before = replace(now, statistics=earlier)(raw)
    return _is_last_frame(now(wrapper.old_obs), seen) or _is_last_frame(before, seen)


def _may_explain(wrapper: VecNormalize, model: BaseAlgorithm) -> bool:
    """Return whether a VecNormalize may be from another time in the model's run.

    It may, unless the raw observation is far nearer to what the model last saw than the scaled one is.
    """
    raw = sb3_internals.observations_before_normalizing(model)
    seen = sb3_internals.last_observations(model)
    if seen is None or not _is_same_shape(wrapper.old_obs, raw):
        return seen is None and bool(moments_of(wrapper))
    scaled, unscaled = (
        sum(np.abs(part(guess, key) - part(seen, key)).sum() for key in moments_of(wrapper))
        for guess in (Normalizer.of(wrapper)(raw), raw)
    )
    return bool(scaled < 2 * unscaled)


def _in_step(wrapper: VecNormalize, model: BaseAlgorithm) -> bool:
    """Return whether a VecNormalize and a model were saved at the same step, judging by the wrapper's count."""
    extra = [
        (each.count - model.num_timesteps) / len(part(wrapper.old_obs, key))
        for key, each in moments_of(wrapper).items()
    ]
    return sb3_internals.was_in_mid_rollout(model) and bool(extra) and all(0 < n < _FEW_RESETS for n in extra)


def _is_same_shape(first: Batch, second: Batch) -> bool:
    return bool(map_batch(np.shape, first) == map_batch(np.shape, second))


def _is_last_frame(frame: Batch, stack: Batch) -> bool:
    """Return whether ``frame`` equals ``stack``, or is the newest frame in it."""
    pairs = [(leaf, part(stack, key)[..., -leaf.shape[-1] :]) for key, leaf in parts(frame).items()]
    # An image that was transposed after scaling is left out.
    matches = [np.allclose(ours, theirs, rtol=1e-4, atol=1e-5) for ours, theirs in pairs if ours.shape == theirs.shape]
    return bool(matches) and all(matches)
