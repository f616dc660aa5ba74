"""The command line of `python -m jax_ext`. docs/reference/commands.md is its manual."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path

from jax_ext._cli import bench, bench_step, doctor, job, selftest, tune
from jax_ext._testing import cases


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    parser = argparse.ArgumentParser(prog="python -m jax_ext")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help=doctor.__doc__, description=doctor.__doc__)
    known = {"selftest": selftest.known_names(), "bench": list(cases.for_team(2))}
    for name, module in [("selftest", selftest), ("bench", bench)]:
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument(
            "operations", nargs="*", metavar="OPERATION", help=f"default: {', '.join(known[name])}"
        )
        _add_job_arguments(command)
    command = commands.add_parser("tune", help=tune.__doc__, description=tune.__doc__)
    command.add_argument("file", type=Path, metavar="FILE", help="where process 0 writes them")
    _add_job_arguments(command)
    commands.choices["bench"].add_argument(
        "--json", type=Path, metavar="FILE", help="also write the figures here, from process 0"
    )
    bench_step.add_arguments(commands.choices["bench"])
    options = parser.parse_args(arguments)

    # XLA's pool would crowd out the symmetric heap, and whatever else uses these GPUs.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if options.command == "doctor":
        return doctor.run()

    if mistake := _mistake(options, known.get(options.command, ())):
        commands.choices[options.command].error(mistake)
    os.environ["JAX_EXT_STRICT"] = "1"
    # These ranks keep in step, so one that is a minute late is not coming.
    os.environ.setdefault("JAX_EXT_TIMEOUT_S", "60")
    job.start(options.distributed, options.coordinator, options.processes, options.process_id)
    if options.command == "tune":
        return tune.run(options.file)
    operations = options.operations or known[options.command]
    if options.command == "selftest":
        os.environ["JAX_EXT_CUBLAS"] = "0"
        return selftest.run(operations)
    if options.model:
        return bench_step.run(options)
    return bench.run(operations, options.json)


def _add_job_arguments(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group(
        "under jax.distributed", f"Run one command a process, and {job.OWN_GPUS}."
    )
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument("--processes", type=int, metavar="N", help="how many there are")
    group.add_argument("--process-id", type=int, metavar="I", help="this one, from 0 to N-1")
    group.add_argument(
        "--distributed",
        action="store_true",
        help="let JAX detect what is not given, as under Slurm or Open MPI",
    )


def _mistake(options: argparse.Namespace, operations: Sequence[str]) -> str | None:
    for name in getattr(options, "operations", ()):
        if name not in operations:
            return f"OPERATION is {name!r}; use some of {', '.join(operations)}"
    if options.command == "bench" and (mistake := bench_step.mistake(options)):
        return mistake
    address, count, index = place = options.coordinator, options.processes, options.process_id
    if not options.distributed and place.count(None) in (1, 2):
        return "give all of --coordinator, --processes and --process-id, or add --distributed"
    if address is not None:
        parts = re.fullmatch(r".+:(\d+)", address)
        if not parts or not 0 < int(parts[1]) < 2**16:
            return f"--coordinator is {address!r}; use HOST:PORT, with a port from 1 to 65535"
    if count is not None and count < 1:
        return f"--processes is {count}; use 1 or more"
    if index is not None and not 0 <= index < (count or index + 1):
        return f"--process-id is {index}; use 0 or more, and less than --processes"
    for attribute, argument in [("json", "--json"), ("file", "FILE")]:
        if (path := getattr(options, attribute, None)) and not index and not _can_write(path):
            return f"{argument} is {path}; name a writeable file in a folder that exists"
    return None


def _can_write(path: Path) -> bool:
    if path.exists():
        return not path.is_dir() and os.access(path, os.W_OK)
    return path.parent.is_dir() and os.access(path.parent, os.W_OK)
