"""Gradients travel in buckets, since most are too small to repay the fixed cost of an exchange."""

from collections.abc import Callable, Iterator

from tapegraph.backend import copying, devices
from tapegraph.backend.devices import Array
from tapegraph.backend.elementwise import cast, parts, widen
from tapegraph.engine.tensor import Tensor

_BUCKET_BYTES = 2**25  # larger ones would gain little, and each is briefly held twice


def exchange(parameters: list[Tensor], share: float, add_up: Callable[[Array], Array]) -> None:
    """Set each gradient to the ranks' total of `share` times their own. A missing one counts as 0."""
    for bucket in _buckets(parameters):
        device, dtype = bucket[0].device, bucket[0].dtype
        with devices.use(device):
            xp = devices.xp_on(device)
            own = [
                xp.zeros(p.size, dtype) if p._grad is None else copying.reshape(p._grad._array, (p.size,))
                for p in bucket
            ]
            flat = widen(copying.concatenate(own, 0))
            flat *= share
            total = cast(add_up(parts(flat)).reshape(-1).view(flat.dtype), dtype)
        start = 0
        for p in bucket:
            p._grad = Tensor(total[start : (start := start + p.size)].reshape(p.shape))


def _buckets(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    """Group parameters of one device and dtype. One that is larger than a bucket has its own."""
    kinds: dict[object, list[Tensor]] = {}
    for p in parameters:
        kinds.setdefault((p.device, p.dtype), []).append(p)
    for alike in kinds.values():
        bucket: list[Tensor] = []
        filled = 0
        for p in alike:
            if bucket and filled + p.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, filled = [], 0
            bucket.append(p)
            filled += p.nbytes
        yield bucket
