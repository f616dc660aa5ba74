"""The sharding of a product that something other than a sum follows."""

import jax
from jax.sharding import NamedSharding

from jax_ext._dispatch.sharding import explicit
from jax_ext._gemm import groups as grouping


def whole_sums(
    operation: str,
    a: jax.Array,
    b: jax.Array,
    is_grouped: bool,
    out: explicit.OutSharding,
    transpose_b: bool = False,
) -> NamedSharding | None:
    """On an Explicit mesh, with `jnp.matmul`'s errors."""
    sharding = grouping.product_sharding(operation, a, b, is_grouped, out, transpose_b)
    if sharding and sharding.spec.unreduced:
        raise ValueError(
            f"{operation}'s out_sharding is {out}, but it needs whole sums; leave out unreduced"
        )
    return sharding
