"""The operations' records: one module for each folder of `_ops`, with a function `cases(ranks)`."""

import importlib
import pkgutil

from jax_ext._testing.case import Case


def for_team(ranks: int) -> dict[str, Case]:
    """By name, with those that need the least first."""
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    found = [case for name in names for case in importlib.import_module(name).cases(ranks)]
    return {case.name: case for case in sorted(found, key=lambda case: case.needs.value)}
