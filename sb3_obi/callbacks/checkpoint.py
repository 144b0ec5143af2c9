"""A model as it was at one time, ready to be kept as the best."""

import io
import pickle
from pathlib import Path
from typing import NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_obi.evaluator.saving.archive import replaced_atomically
from sb3_obi.policies.sb3.loading import AnyPath


class Checkpoint(NamedTuple):
    """The bytes of a saved model, and of its pickled VecNormalize if it has one."""

    archive: bytes
    statistics: bytes | None

    @classmethod
    def of(cls, model: BaseAlgorithm) -> "Checkpoint":
        """Save the model as it is now, in memory."""
        archive, normalizer = io.BytesIO(), model.get_vec_normalize_env()
        model.save(archive)
        return cls(archive.getvalue(), None if normalizer is None else pickle.dumps(normalizer))

    def save_as_best(self, folder: AnyPath) -> None:
        """Write ``best_model.zip``, with its own statistics where ``ModelPolicy`` looks for them."""
        beside = Path(folder, "best_model_vecnormalize.pkl")
        with replaced_atomically(Path(folder, "best_model.zip")) as file:
            file.write(self.archive)
            if self.statistics is None:
                beside.unlink(missing_ok=True)
            else:
                with replaced_atomically(beside) as other:
                    other.write(self.statistics)
