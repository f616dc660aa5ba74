"""What `selftest` checks. Operations are looked up by their public names, when they are traced."""

from jax_ext._cli.checks import collectives, fused, kernels, memory, products
from jax_ext._cli.checks.check import Check


def for_team(ranks: int) -> list[Check]:
    families = [products, collectives, fused, kernels, memory]
    return [check for family in families for check in family.checks(ranks)]


def operations() -> list[str]:
    return list(dict.fromkeys(name for check in for_team(2) for name in check.names))
