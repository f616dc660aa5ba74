"""jax_ext.gated_matmul beside XLA."""

import harness

from jax_ext._testing import cases

# M, N and K, and the least speed relative to XLA's.
TARGETS = {(4096, 14336, 4096): 1.08, (16, 14336, 4096): None}


def main() -> None:
    harness.start()
    case = cases.for_team(1)["gated_matmul"]
    for (m, n, k), target in TARGETS.items():
        sets = harness.random_inputs(case.shapes(m, n, k))
        times = harness.kernel_times({"ours": case.ours, "XLA": case.plain}, sets, like="XLA")
        harness.report(f"gated {m}x{n}x{k}", times, {"XLA": target}, case.flops(m, n, k))


if __name__ == "__main__":
    main()
