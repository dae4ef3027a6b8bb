"""Runs the kernels of a schedule on a CPU: as compiled loops, or by NumPy where there are none."""

import collections
from collections.abc import Iterator

from tapegraph.backend.common import address
from tapegraph.backend.devices import CPU, Array
from tapegraph.backend.timing import Span
from tapegraph.compiler import host
from tapegraph.compiler.cpu import jit, source
from tapegraph.compiler.cpu.ir import Unsupported
from tapegraph.compiler.cpu.script import Script
from tapegraph.compiler.elements import Extent
from tapegraph.compiler.schedule import Kernel
from tapegraph.compiler.values import Origin, allocate


def _written(kernel: Kernel) -> source.Source | None:
    try:
        return None if jit.problem() else source.write(kernel, jit.vector_bytes())
    except Unsupported:
        return None


def run(
    kernels: collections.deque[Kernel], script: Script
) -> Iterator[tuple[list[Origin], str | None, int, float]]:
    """Store the kernels' outputs, and yield each one's ops, text, bytes and seconds. It empties `kernels`."""
    sources = collections.deque(map(_written, kernels))
    launches = collections.deque(jit.prepare([each for each in sources if each]))
    while kernels:
        kernel, written, span = kernels.popleft(), sources.popleft(), Span(CPU)
        if written is None:
            steps = host.Steps(kernel)
            outputs = script.call(steps, [each.array for each in steps.take_inputs()])
            origins, text = steps.origins, None
            script.outline.append(steps.outline)
        else:
            outputs = _launch(kernel, written, launch := launches.popleft(), script)
            origins, text = written.origins, launch.text
            script.outline.append((hash(written.body), *[repr(each.value) for each in written.holes]))
        yield origins, text, kernel.bytes, span.stop().seconds
        for value, array in zip(kernel.outputs, outputs, strict=True):
            value.store(array)
        outputs = array = None


def _launch(kernel: Kernel, written: source.Source, launch: jit.Launch, script: Script) -> list[Array]:
    outputs = [allocate(each.shape, each.dtype, each.order, CPU) for each in kernel.outputs]
    inputs = [(x.array, -Extent.of(x).origin * x.dtype.itemsize) for x in written.inputs]
    launch.run([address(array) + shift for array, shift in inputs] + list(map(address, outputs)))
    script.launch(launch, [script.view(*each) for each in inputs], outputs)
    return outputs
