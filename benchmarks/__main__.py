import argparse

import tapegraph as tg
from benchmarks import small
from benchmarks.harness import OURS, describe_machine, measure

WORKLOADS = {workload.name: workload for workload in small.WORKLOADS}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Time tapegraph beside its peers."
    )
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"any of {', '.join(WORKLOADS)} (default: all)"
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if one works)")
    parser.add_argument("--repeats", type=int, default=51, help="timed runs of each (default: %(default)s)")
    arguments = parser.parse_args()
    if unknown := [row for row in arguments.rows if row not in WORKLOADS]:
        parser.error(f"no row called {unknown[0]!r}; the rows are {', '.join(WORKLOADS)}")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    try:
        device = tg.zeros((), device=arguments.device).device
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))
    print(f"{'row':<16}{'contender':<16}{'median':>10}  {'unit':<12}our time / theirs")
    for row in arguments.rows or WORKLOADS:
        times = measure(WORKLOADS[row], device, arguments.repeats)
        for name, time in times.items():
            ratio = "" if name == OURS else f"{times[OURS] / time:.2f}"
            print(f"{row:<16}{name:<16}{time:>10.2f}  {WORKLOADS[row].unit:<12}{ratio}".rstrip(), flush=True)
    print(f"on {device}: {describe_machine(device)}")


if __name__ == "__main__":
    main()
