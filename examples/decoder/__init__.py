"""The model that train.py trains. It is also installed, for `python -m jax_ext bench --model`."""

from .model import MODELS, Config
from .ops import TOKENS, Ops, with_jax_ext
from .training import AXES, Training

__all__ = ["AXES", "MODELS", "TOKENS", "Config", "Ops", "Training", "with_jax_ext"]
