"""Stops the import of a source folder that hides the installed package."""

import importlib.util
from pathlib import Path

if not importlib.util.find_spec("jax_ext._native"):
    raise ImportError(
        f"jax_ext was found in its source folder, {Path(__file__).parents[1]}, which has no native "
        "module; run from another folder, or with python -P, or through ./dev"
    )
