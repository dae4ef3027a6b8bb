import argparse
import contextlib

import tapegraph as tg
from benchmarks import gradients, layers, msd, small, spatial, training, transforms
from benchmarks.harness import COMPILED, FLOOR, OURS, describe_machine, measure

WORKLOADS = {
    each.name: each
    for family in (small, layers, gradients, transforms, spatial, msd, training)
    for each in family.WORKLOADS
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Time tapegraph beside its peers."
    )
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"any of {', '.join(WORKLOADS)} (default: all)"
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if one works)")
    parser.add_argument("--repeats", type=int, default=51, help="timed runs of each (default: %(default)s)")
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which starts slowly"
    )
    parser.add_argument(
        "--calls", type=int, help="calls queued in each timed run on a GPU (default: the row's own)"
    )
    arguments = parser.parse_args()
    if unknown := [row for row in arguments.rows if row not in WORKLOADS]:
        parser.error(f"no row called {unknown[0]!r}; the rows are {', '.join(WORKLOADS)}")
    if arguments.repeats < 1 or (arguments.calls is not None and arguments.calls < 1):
        parser.error("--repeats and --calls must be at least 1")
    try:
        device = tg.zeros((), device=arguments.device).device
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))
    with contextlib.suppress(ImportError):
        import torch

        # Handing backward to PyTorch's own thread can take longer than a whole row.
        torch.autograd.set_multithreading_enabled(False)
    print(
        f"{'row':<21}{'contender':<21}{'median':>8}  {'unit':<10}{'of the floor':>12}{'best peer / this':>18}"
        f"{'peak MiB':>10}"
    )
    for row in arguments.rows or WORKLOADS:
        if WORKLOADS[row].needs_gpu and device == "cpu":
            print(f"{row:<21}needs a GPU")
            continue
        times, peaks = measure(
            WORKLOADS[row],
            device,
            arguments.repeats,
            [COMPILED] * arguments.no_compile,
            arguments.calls,
        )
        peers = [time for name, time in times.items() if name != FLOOR and not name.startswith(OURS)]
        for name, time in times.items():
            share = f"{times[FLOOR] / time:.0%}" if FLOOR in times else ""
            ratio = f"{min(peers) / time:.2f}" if peers and name.startswith(OURS) else ""
            line = f"{row:<21}{name:<21}{time:>8.3f}  {WORKLOADS[row].unit:<10}{share:>12}{ratio:>18}"
            line += f"{peaks[name] / 2**20:>10.0f}" if name in peaks else ""
            print(line.rstrip(), flush=True)
    print(f"on {device}: {describe_machine(device)}")


if __name__ == "__main__":
    main()
