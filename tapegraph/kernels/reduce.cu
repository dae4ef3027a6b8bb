constexpr int SUM = 0, MAX = 1, MIN = 2;

template <int How, typename A> __device__ A combine(A a, A b) {
    if constexpr (How == SUM) return a + b;
    else return (How == MAX ? b > a : b < a) || b != b ? b : a;
}

// Reduces (outer, rows, inner) to (outer, parts, inner): part p takes rows p, p + parts, and so on. A
// thread owns one result. Neighbours read neighbours however narrow `inner` is, so this one kernel
// serves rows, columns and everything between. `slab` is parts * inner, and `block` is rows * inner.
template <typename T, typename Out, int How, typename Index>
__global__ void reduce(const T* __restrict__ x, Index block, Index slab, double divisor, Out* __restrict__ y,
                       Index size) {
    using A = tg::Acc<T>;
    constexpr int IN_FLIGHT = 8;
    for (Index i : tg::each(size)) {
        const T* from = x + i / slab * block;
        Index at = i % slab;
        A total = from[at];
        for (at += slab; block - at > (IN_FLIGHT - 1ll) * slab; at += IN_FLIGHT * slab) {
            A values[IN_FLIGHT];
#pragma unroll
            for (int k = 0; k < IN_FLIGHT; ++k) values[k] = from[at + k * slab];
#pragma unroll
            for (int k = 1; k < IN_FLIGHT; ++k) values[0] = combine<How>(values[0], values[k]);
            total = combine<How>(total, values[0]);
        }
        for (; at < block; at += slab) total = combine<How>(total, A(from[at]));
        y[i] = total / A(divisor);
    }
}
