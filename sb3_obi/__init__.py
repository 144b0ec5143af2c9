"""Policy values with confidence intervals for Stable-Baselines3.

The public names are listed in ``__init__.pyi``. Each is imported on first use, so that registering the environments
or asking the command line for help does not wait for torch.
"""

import lazy_loader

from sb3_obi import envs  # noqa: F401

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
