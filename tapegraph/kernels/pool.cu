#include "window.cuh"

// A thread owns one window. The first largest element wins, and a NaN beats any number.
template <typename T, typename Tap, typename Index>
__global__ void max_pool(const T* __restrict__ x, Window w, T* __restrict__ y, Tap* __restrict__ winners,
                         Index size) {
    for (Index i : tg::each(size)) {
        const Point<Index> o(i, w.output);
        const T* plane = x + o.plane * Index(w.inputs());
        tg::Acc<T> best = 0;
        int winner = -1;
        for_taps(w, o, [&](int tap, Index offset) {
            const tg::Acc<T> value = plane[offset];
            if (winner < 0 || value > best || (value != value && best == best)) {
                best = value;
                winner = tap;
            }
        });
        y[i] = best;
        winners[i] = Tap(winner);
    }
}

// A thread owns one input element and sums the windows that it won. Gathering needs no atomics,
// so the result is the same on every run.
template <typename T, typename Tap, typename Index>
__global__ void to_winners(const T* __restrict__ y, const Tap* __restrict__ winners, Window w,
                           T* __restrict__ x, Index size) {
    for (Index i : tg::each(size)) {
        const Point<Index> element(i, w.input);
        const Index plane = element.plane * Index(w.outputs());
        tg::Acc<T> sum = 0;
        for_windows(w, element, [&](int tap, Index offset) {
            if (winners[plane + offset] == Tap(tap)) sum += y[plane + offset];
        });
        x[i] = sum;
    }
}

// The adjoint of to_winners. A thread owns one window and reads its winner.
template <typename T, typename Tap, typename Index>
__global__ void from_winners(const T* __restrict__ x, const Tap* __restrict__ winners, Window w,
                             T* __restrict__ y, Index size) {
    for (Index i : tg::each(size)) {
        const Point<Index> o(i, w.output);
        y[i] = x[o.plane * Index(w.inputs()) + tap_offset(w, o, int(winners[i]))];
    }
}
