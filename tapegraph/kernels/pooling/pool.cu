#include "window.cuh"

// A thread works at one place in Many planes, `skip` apart, which share its index arithmetic and keep
// enough loads in flight.

// With Max, the maximum of each window and its winning tap. Otherwise each window's sum over its
// divisor, which is `divisors[its offset in the plane]` if they are Uneven. A place is a window. If
// neighbouring windows are too far apart for their loads to coalesce, a Team of one warp shares each.
template <typename T, typename Tap, typename G, bool Max, bool Uneven, int Many, int Team, typename Index>
__global__ void pool(const T* __restrict__ x, OPTIONAL const int* __restrict__ table,
                     OPTIONAL const tg::Acc<T>* __restrict__ divisors, Sizes sizes, tg::Acc<T> divisor,
                     Index skip, T* __restrict__ y, Tap* __restrict__ winners, Index size) {
    using A = tg::Acc<T>;
    using Window = typename G::template Window<Index>;
    for (Index thread : tg::each(size)) {
        const Index i = Team > 1 ? thread / Team : thread, count = size / Team;
        Largest<A> largest[Many];
        Sum<A> sum[Many];
#pragma unroll
        for (int m = 0; m < Many; ++m) {  // no store here, so that all the loads can be issued first
            const Window window(i, m * skip, sizes, table);
            const Index plane = window.plane * window.input_size();
            const auto reduce = [&](auto& state) {
                const auto offer = [&](int tap, A value) { state.offer(value, tap); };
                if constexpr (Team > 1) window.for_lane_taps(thread % Team, x, plane, state.neutral(), offer);
                else window.for_taps(x, plane, state.neutral(), offer);
                state.template merge_team<Team>();
            };
            largest[m].place = window.first_real_tap();
            if constexpr (Max) reduce(largest[m]);
            else reduce(sum[m]);
        }
        if (thread % Team != 0) continue;
        if constexpr (Uneven) {
            const Window window(i, 0, sizes, table);
            divisor = divisors[i - window.plane * window.output_size()];
        }
#pragma unroll
        for (int m = 0; m < Many; ++m) {
            y[i + m * count] = Max ? largest[m].value : sum[m].value / divisor;
            if constexpr (Max) winners[i + m * count] = Tap(largest[m].place);
        }
    }
}

// The adjoint of pool. A place is a pack of Width input elements, and its thread sums what the windows
// around send to each. Gathering needs no atomics, so the result is the same on every run.
template <typename T, typename Tap, typename G, bool Max, bool Uneven, int Many, int Width, typename Index>
__global__ void unpool(const T* __restrict__ y, OPTIONAL const Tap* __restrict__ winners,
                       OPTIONAL const int* __restrict__ table,
                       OPTIONAL const tg::Acc<T>* __restrict__ divisors, Sizes sizes, tg::Acc<T> reciprocal,
                       Index skip, T* __restrict__ x, Index size) {
    using A = tg::Acc<T>;
    for (Index i : tg::each(size)) {
        Pack<T, Width> results[Many];
#pragma unroll
        for (int m = 0; m < Many; ++m) {
            const typename G::template Elements<Index, Width> elements(i * Width, m * skip, sizes, table);
            const Index plane = elements.plane * elements.output_size();
            A sums[Width] = {};
            elements.for_windows([&](const auto& window) {
                A value = window.read(y, plane, A(0));  // so a window that is not there does no harm
                if constexpr (Uneven) value /= window.read(divisors, 0, A(1));
                const int winner = Max ? window.read(winners, plane, 0) : 0;
#pragma unroll
                for (int v = 0; v < Width; ++v) {
                    if (Max ? window.is_tap(v, winner) : window.reads(v)) sums[v] += value;
                }
            });
#pragma unroll
            for (int v = 0; v < Width; ++v) results[m].at[v] = Max || Uneven ? sums[v] : sums[v] * reciprocal;
        }
#pragma unroll
        for (int m = 0; m < Many; ++m) store(x + (i + m * size) * Width, results[m]);
    }
}

// A thread owns one window, and turns its winning tap into an offset in the input plane.
template <typename Tap, typename G, typename Index>
__global__ void winner_places(const Tap* __restrict__ winners, Sizes sizes,
                              OPTIONAL const int* __restrict__ table, long long* __restrict__ places,
                              Index size) {
    for (Index i : tg::each(size)) {
        places[i] = typename G::template Window<Index>(i, 0, sizes, table).offset_of_tap(winners[i]);
    }
}
