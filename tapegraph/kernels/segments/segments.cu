// Pooling over segments. x is (rows, channels, pixels) and y is (rows, channels, count). With IsLast the
// channels are their last axis instead, and Channels divides its length. `ids`, `order` and `starts` are
// those of a Partition (grouping.py).
#include "../../backend/common.cuh"

constexpr int SUM = 0, MEAN = 1, MAX = 2, MIN = 3, MOMENTS = 4;

// The order is cut into pieces, so that no team is left alone with a giant segment. A segment's head runs
// to the second cut after its start; what lies beyond is tails, at most one in each piece. Such a long
// segment leaves a partial state in each piece that its head or a tail ends in.
struct Extent {
    Divider items, groups;  // an item is a head or a piece, and a group is Channels channels
    Divider chunks;         // of `items` each, so that all groups read a chunk's ids while they are cached
    Divider taps;           // in a weighted sum, how many of the partition's pixels read each one of x
    long long rows, channels;
    int pixels, count, pieces, piece_bits, x_pixels;
};

// Reads one element, and has the L2 cache fetch its whole line, the rest of which other teams soon need.
template <typename T> __device__ T read_with_line(const T* from) {
#if __CUDA_ARCH__ >= 750
    T value;
    if constexpr (sizeof(T) == 2) asm("ld.global.nc.L2::128B.b16 %0, [%1];" : "=h"(value.bits) : "l"(from));
    else if constexpr (sizeof(T) == 4) asm("ld.global.nc.L2::128B.f32 %0, [%1];" : "=f"(value) : "l"(from));
    else asm("ld.global.nc.L2::128B.f64 %0, [%1];" : "=d"(value) : "l"(from));
    return value;
#else
    return *from;
#endif
}

// Sums of deviations from one of the segment's own values, so data far from zero loses nothing.
struct Moments {
    double sum = 0, squares = 0;
    __device__ void offer(double deviation, int) { sum += deviation, squares += deviation * deviation; }
    __device__ void merge(const Moments& other) { sum += other.sum, squares += other.squares; }
    template <int Team> __device__ void merge_team() {
        const auto add = [](double a, double b) { return a + b; };
        sum = across_lanes<Team>(sum, add), squares = across_lanes<Team>(squares, add);
    }
};

template <typename A, int How> struct StateFor {
    using type = Sum<A>;
};
template <typename A> struct StateFor<A, MAX> {
    using type = Largest<A>;
};
template <typename A> struct StateFor<A, MIN> {
    using type = Largest<A>;
};
template <typename A> struct StateFor<A, MOMENTS> {
    using type = Moments;
};

// One segment, in a group of channels of one row.
template <typename T, int How, int Channels, bool IsLast, typename Index> struct Job {
    using State = typename StateFor<tg::Acc<T>, How>::type;
    State states[Channels];
    double origins[Channels] = {};
    Index row, first_channel, channels;
    int item, last_channel, piece_bits, segment = -1, start = 0, stop = 0;

    // Neighbouring teams differ along the axis that is last in memory.
    __device__ Job(Index team, const Extent& extent)
        : channels(extent.channels), piece_bits(extent.piece_bits) {
        if constexpr (!IsLast) item = extent.items.take_from(team);
        first_channel = extent.groups.take_from(team) * Channels;
        if constexpr (IsLast) item = extent.items.take_from(team);
        item += extent.chunks.take_from(team) * extent.items.length;
        row = team;
        const Index left = channels - first_channel;
        last_channel = (left < Channels ? left : Channels) - 1;
    }
    // Spare channels repeat the last one, so that loads need no branch.
    __device__ Index plane(int c) const { return row * channels + first_channel + min(c, last_channel); }
    // Where element i of channel c lies, in an array that has `length` of them.
    __device__ Index at(int c, int i, int length) const {
        return IsLast ? (row * length + i) * channels + first_channel + c : plane(c) * length + i;
    }

    __device__ void choose(int id, const T* x, const int* order, const int* starts, const Extent& extent) {
        if ((segment = id) < 0) return;
        start = starts[row * (extent.count + 1) + id], stop = starts[row * (extent.count + 1) + id + 1];
        if (start == stop || How == SUM || How == MEAN) return;
        const int first = order[row * extent.pixels + start];
#pragma unroll
        for (int c = 0; c < Channels; ++c) {
            if constexpr (How == MAX || How == MIN) states[c].place = first;
            if constexpr (How == MOMENTS) {
                const double value = tg::Acc<T>(x[at(c, first, extent.pixels)]);
                origins[c] = value - value == 0 ? value : 0;
            }
        }
    }
    __device__ int head_piece() const { return (start >> piece_bits) + 1; }
    __device__ int head_stop() const { return min(stop, (head_piece() + 1) << piece_bits); }
    __device__ Index partial(int c, int piece, const Extent& extent) const {
        return plane(c) * extent.pieces + piece;
    }

    // `extra` takes the winning pixel, or the variance.
    template <typename Out, typename Extra>
    __device__ void finish(Out* y, Extra* extra, const Extent& extent) const {
        const int n = max(stop - start, 1);
#pragma unroll
        for (int c = 0; c < Channels; ++c) {
            const Index i = at(c, segment, extent.count);
            const State& state = states[c];
            if constexpr (How == MOMENTS) {
                const double mean = state.sum / n, variance = state.squares / n - mean * mean;
                y[i] = origins[c] + mean;
                extra[i] = variance < 0 ? 0 : variance;
            } else if constexpr (How == MAX || How == MIN) {
                y[i] = start == stop ? 0 : How == MAX ? state.value : -state.value;
                extra[i] = start == stop ? -1 : state.place;
            } else {
                y[i] = How == MEAN ? state.value / n : state.value;
            }
        }
    }
};

// A Team of lanes owns a head or a tail in Channels channels, which share the cost of reading the order.
// Neighbouring teams own neighbouring segments, so what one leaves of a cache line serves the next.
// If IsWeighted, pixel p of the partition stands for weights[p] times pixel p / taps of x.
template <typename T, typename Id, typename Out, typename Extra, int How, int Channels, bool IsLast,
          bool IsWeighted, int Team, int Turns, typename Index>
__global__ void pool_segments(const T* __restrict__ x, const Id* __restrict__ ids,
                              const int* __restrict__ order, const int* __restrict__ starts,
                              OPTIONAL const T* __restrict__ weights, Extent extent, Out* __restrict__ y,
                              Extra* __restrict__ extra, double* __restrict__ partials, Index size) {
    using Work = Job<T, How, Channels, IsLast, Index>;
    for (Index thread : tg::each(size)) {
        Work job(thread / Team, extent);
        const int member = thread % Team, piece = job.item - extent.count;
        const int length = 1 << extent.piece_bits;
        const Index base = job.row * extent.pixels;
        if (job.row < extent.rows) {
            job.choose(piece < 0 ? job.item : ids[base + order[base + piece * length]], x, order, starts,
                       extent);
        }
        const bool is_tail = piece > job.head_piece() && job.segment >= 0;
        const int begin = piece < 0 ? job.start : piece * length;
        const int end = piece < 0 ? job.head_stop() : is_tail ? min(job.stop, begin + length) : begin;

        // Past the end a lane reads the last pixel again, which cannot change an extreme.
        for (int at = begin + member; at < end; at += Turns * Team) {
            int pixels[Turns];
            tg::Acc<T> values[Turns][Channels];
#pragma unroll
            for (int t = 0; t < Turns; ++t) pixels[t] = order[base + min(at + t * Team, end - 1)];
#pragma unroll
            for (int t = 0; t < Turns; ++t) {
                int from = pixels[t];
                if constexpr (IsWeighted) extent.taps.take_from(from);
                Pack<T, Channels> pack;
                if constexpr (IsLast) pack = load<Channels>(x + job.at(0, from, extent.x_pixels));
#pragma unroll
                for (int c = 0; c < Channels; ++c) {
                    values[t][c] = IsLast ? pack.at[c] : read_with_line(x + job.at(c, from, extent.x_pixels));
                    if constexpr (IsWeighted) values[t][c] *= weights[base + pixels[t]];
                }
            }
#pragma unroll
            for (int t = 0; t < Turns; ++t) {
                const bool is_real = at + t * Team < end;
#pragma unroll
                for (int c = 0; c < Channels; ++c) {
                    const tg::Acc<T> value = values[t][c];
                    if constexpr (How == MOMENTS)
                        job.states[c].offer(is_real ? value - job.origins[c] : 0, 0);
                    else if constexpr (How >= MAX)
                        job.states[c].offer(How == MAX ? value : -value, pixels[t]);
                    else job.states[c].offer(is_real ? value : 0, 0);
                }
            }
        }
#pragma unroll
        for (int c = 0; c < Channels; ++c) job.states[c].template merge_team<Team>();

        if (member != 0 || job.segment < 0 || (piece >= 0 && !is_tail)) continue;
        if (!is_tail && end == job.stop) {
            job.finish(y, extra, extent);
            continue;
        }
#pragma unroll
        for (int c = 0; c < Channels; ++c) {
            const Index slot = job.partial(c, is_tail ? piece : job.head_piece(), extent);
            reinterpret_cast<typename Work::State*>(partials)[slot] = job.states[c];
        }
    }
}

// A warp owns one piece. If a long segment's head ends there, it merges that segment's partial states.
template <typename T, typename Id, typename Out, typename Extra, int How, int Channels, bool IsLast,
          typename Index>
__global__ void join_pieces(const T* __restrict__ x, const Id* __restrict__ ids,
                            const int* __restrict__ order, const int* __restrict__ starts,
                            const double* __restrict__ partials, Extent extent, Out* __restrict__ y,
                            Extra* __restrict__ extra, Index size) {
    using Work = Job<T, How, Channels, IsLast, Index>;
    for (Index thread : tg::each(size)) {
        Work job(thread / WARP, extent);
        const Index base = job.row * extent.pixels;
        job.choose(ids[base + order[base + (job.item << extent.piece_bits)]], x, order, starts, extent);
        if (job.item != job.head_piece() || job.head_stop() == job.stop) continue;
        for (int piece = job.item + thread % WARP; piece <= (job.stop - 1) >> extent.piece_bits;
             piece += WARP) {
#pragma unroll
            for (int c = 0; c < Channels; ++c) {
                job.states[c].merge(
                    reinterpret_cast<const typename Work::State*>(partials)[job.partial(c, piece, extent)]);
            }
        }
#pragma unroll
        for (int c = 0; c < Channels; ++c) job.states[c].template merge_team<WARP>();
        if (thread % WARP == 0) job.finish(y, extra, extent);
    }
}

// The adjoints. A thread owns Width neighbouring pixels in Channels channels, and gives each its segment's
// y: whole for SUM, shared out for MEAN, only to the winner for MAX, and for MOMENTS plus slope * (x - mean).
// `extra` holds the winners or the slopes. An item is a pack here, and Width is 1 if IsLast.
template <typename T, typename Y, typename Id, typename Extra, int How, int Channels, bool IsLast, int Width,
          typename Index>
__global__ void spread(const Y* __restrict__ y, const Id* __restrict__ ids,
                       OPTIONAL const int* __restrict__ starts, OPTIONAL const Extra* __restrict__ extra,
                       OPTIONAL const double* __restrict__ means, OPTIONAL const T* __restrict__ x,
                       Extent extent, T* __restrict__ out, Index size) {
    using A = tg::Acc<T>;
    for (Index thread : tg::each(size)) {
        const Job<T, SUM, Channels, IsLast, Index> job(thread, extent);
        if (job.item * Width >= extent.pixels) continue;
        const Pack<Id, Width> id = load<Width>(ids + job.row * extent.pixels + job.item * Width);
        A shares[Width];
        if constexpr (How == MEAN) {
#pragma unroll
            for (int v = 0; v < Width; ++v) {
                const int* edge = starts + job.row * (extent.count + 1) + max(int(id.at[v]), 0);
                shares[v] = A(1) / max(edge[1] - edge[0], 1);
            }
        }
        Pack<T, Width> results[Channels];
#pragma unroll
        for (int c = 0; c < Channels; ++c) {
#pragma unroll
            for (int v = 0; v < Width; ++v) {
                const Index i = job.at(c, max(int(id.at[v]), 0), extent.count);
                A value = y[i];
                if constexpr (How == MAX) value = extra[i] == job.item * Width + v ? value : 0;
                if constexpr (How == MEAN) value *= shares[v];
                if constexpr (How == MOMENTS) {
                    const A own = x[job.at(c, job.item * Width + v, extent.pixels)];
                    value += extra[i] * A(own - means[i]);
                }
                results[c].at[v] = id.at[v] < 0 ? 0 : value;
            }
        }
        Pack<T, Channels> pixel;
#pragma unroll
        for (int c = 0; c < Channels; ++c) {
            if constexpr (IsLast) pixel.at[c] = results[c].at[0];
            else if (c <= job.last_channel)
                store(out + job.at(c, job.item * Width, extent.pixels), results[c]);
        }
        if constexpr (IsLast) store(out + job.at(0, job.item, extent.pixels), pixel);
    }
}
