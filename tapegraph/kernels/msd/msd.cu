#include "../../backend/common.cuh"
#include "../../backend/streaming.cuh"
#include "interior.cuh"

// The parts of a mixed-scale dense stack that must run one channel after another; msd.py describes the
// method. Arrays are planes of `pitch` elements, each of which holds one channel of every image.

constexpr int REFLECT = 0, SYMMETRIC = 1, ZEROS = 2;
constexpr int NONE = -1, THREADS = 128, LONGEST_RUN = 8, MAX_ZONES = 64;
constexpr int APART = 32;  // counters, so that each has a cache line of its own

// How many blocks must fit on a multiprocessor. These kernels wait on memory, so more is better until
// registers spill.
template <typename T, int Axes> constexpr int BLOCKS = sizeof(T) > 4 ? 4 : Axes == 2 ? 8 : 6;

// A channel reads the first `reads` of the stack. Its taps lie `shifts` apart, innermost axis first,
// which is never so far that one is mirrored twice.
struct Channel {
    int reads, shifts[3];
};

// `count` channels from `first` on. They read the first `far` channels through a matrix product, and their
// filters start at element `matrix`. The pixels are cut into `tiles`, and a `zone` is so many tiles that no
// tap reaches beyond the next zone.
struct Run {
    Divider lengths[3], tiles, zone;
    Interior interior;
    long long pixels, pitch, matrix;
    int number, inputs, first, count, far, padding;
    Channel channels[LONGEST_RUN];
};

// One launch takes a whole run, in steps of one job for each tile. A job waits only for the earlier steps in
// its own zone and the two beside it, whose finished jobs are counted. CUDA may start blocks in any order, so
// each draws its job from a counter. Then the earlier jobs, which alone it waits for, have all started.
struct Job {
    int step, tile, zone;

    __device__ Job(const Run& run, unsigned* counters)
        : run(run), tickets(counters + run.number * (1 + MAX_ZONES) * APART) {
        __shared__ unsigned ticket;  // `report` keeps the threads together until all have read it
        if (threadIdx.x == 0) ticket = atomicAdd(tickets, 1u);
        __syncthreads();
        step = ticket;
        zone = tile = run.tiles.take_from(step);
        run.zone.take_from(zone);
    }

    // Waits until the earlier steps are done, and the block's fetches. A job must do so before it reports.
    __device__ void await() const {
        if (threadIdx.x < 3 && step > 0) {
            const int zone = this->zone + int(threadIdx.x) - 1, size = run.zone.length;
            const int jobs = zone < 0 ? 0 : step * min(size, int(run.tiles.length) - zone * size);
#if __CUDA_ARCH__ >= 700
            for (int seen = 0; seen < jobs;)
                asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(done(zone)) : "memory");
#else
            while (jobs > 0 && *static_cast<volatile unsigned*>(done(zone)) < jobs) continue;
            __threadfence();
#endif
        }
        await_batches<0>();
        __syncthreads();
    }

    __device__ void report() const {
        __syncthreads();
        if (threadIdx.x == 0) {
#if __CUDA_ARCH__ >= 700
            asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(done(zone)) : "memory");
#else
            __threadfence();
            atomicAdd(done(zone), 1u);
#endif
        }
    }

  private:
    const Run& run;
    unsigned* tickets;

    __device__ unsigned* done(int zone) const { return tickets + (1 + zone) * APART; }
};

__device__ constexpr int power_of_3(int n) { return n == 0 ? 1 : n == 1 ? 3 : n == 2 ? 9 : 27; }

// Where a tap lies along an axis: -1 before the pixel, 0 at it, and 1 after it.
__device__ constexpr int side_of(int tap, int axis) { return tap / power_of_3(axis) % 3 - 1; }

// A pixel's position, and the offsets from it to others in its image.
template <int Axes, int Padding, typename Index> struct Pixel {
    int at[Axes], lengths[Axes], shifts[Axes];

    __device__ Pixel(Index i, const Run& run, const Channel& channel) {
#pragma unroll
        for (int axis = 0; axis < Axes; ++axis) {
            at[axis] = run.lengths[axis].take_from(i);
            lengths[axis] = run.lengths[axis].length, shifts[axis] = channel.shifts[axis];
        }
    }

    // Finds the pixel that this one reads with a tap, and says whether there is one.
    __device__ bool source(int tap, Index& offset) const {
        return find(offset, [&](int axis) -> Move {
            const int shift = side_of(tap, axis) * shifts[axis], i = at[axis] + shift;
            if (side_of(tap, axis) == 0) return {true, 0};
            if (Padding == ZEROS) return {is_inside(i, axis), shift};
            return {true, is_inside(i, axis) ? shift : mirror(i, i < 0, axis) - at[axis]};
        });
    }

    // The inverse. Along each axis at most two pixels read this one: one straight, and one in the mirror,
    // which bit `axis` of `mirrors` picks.
    __device__ bool reader(int tap, int mirrors, Index& offset) const {
        return find(offset, [&](int axis) -> Move {
            const int shift = side_of(tap, axis) * shifts[axis];
            const bool is_mirrored = mirrors >> axis & 1;
            if (side_of(tap, axis) == 0) return {!is_mirrored, 0};
            if (!is_mirrored) return {is_inside(at[axis] - shift, axis), -shift};
            const int seen = mirror(at[axis], shift < 0, axis);
            return {bool(is_inside(seen - shift, axis) & !is_inside(seen, axis)), seen - shift - at[axis]};
        });
    }

    // A bit for each axis along which it may have a reader in the mirror.
    __device__ int borders() const {
        int bits = 0;
#pragma unroll
        for (int axis = 0; axis < Axes; ++axis)
            bits |= (min(at[axis], lengths[axis] - 1 - at[axis]) <= abs(shifts[axis])) << axis;
        return Padding == ZEROS ? 0 : bits;
    }

  private:
    __device__ bool is_inside(int i, int axis) const { return unsigned(i) < unsigned(lengths[axis]); }

    __device__ int mirror(int i, bool at_start, int axis) const {
        constexpr int REPEATS_EDGE = Padding == SYMMETRIC;
        return at_start ? -REPEATS_EDGE - i : 2 * (lengths[axis] - 1) + REPEATS_EDGE - i;
    }

    // A step along one axis. Where it is the same for all pixels, the compiler works it out once.
    struct Move {
        bool exists;
        int length;
    };

    template <typename MoveAlong> __device__ bool find(Index& offset, MoveAlong move_along) const {
        bool exists = true;
        Index stride = 1;
        offset = 0;
#pragma unroll
        for (int axis = 0; axis < Axes; stride *= lengths[axis++]) {
            const Move move = move_along(axis);
            exists &= move.exists, offset += move.length * stride;
        }
        return exists;
    }
};

// The filters with which one member of a run reads its near channels, in shared memory. A run has
// fewer than LONGEST_RUN near channels before its own.
template <typename T, int Taps> struct alignas(16) Weights {
    T at[2 * LONGEST_RUN][(Taps + 3) / 4 * 4];

    __device__ void request(const T* filters, const Run& run, int member) {
        const T* const first = filters + run.matrix + (run.far * run.count + member) * (long long)Taps;
#pragma unroll 1
        for (unsigned i = threadIdx.x; i < (run.channels[member].reads - run.far) * Taps; i += THREADS)
            fetch<1>(at[i / Taps] + i % Taps, first + i / Taps * run.count * Taps + i % Taps);
        end_batch();
    }
};

// Makes the channels of a run, one a step. A thread owns Many pixels. It gathers each tap from that tap's
// plane of `mixed`, which holds what the far channels give, and from the near channels themselves.
template <typename T, int Axes, int Padding, int Many, typename Index>
__global__ void __launch_bounds__(THREADS, BLOCKS<T, Axes>)
    grow(const T* __restrict__ filters, const T* __restrict__ biases, const T* __restrict__ mixed, Run run,
         T* stack, unsigned* counters) {
    constexpr int TAPS = power_of_3(Axes);
    const Index pitch = run.pitch, pixels = run.pixels;
    __shared__ Weights<T, TAPS> weights;
    for (unsigned turn = blockIdx.x; turn < run.count * unsigned(run.tiles.length); turn += gridDim.x) {
        const Job job(run, counters);
        const int step = job.step, index = run.first + step;
        const Index first = Index(job.tile) * (Many * THREADS) + threadIdx.x;
        const Channel channel = run.channels[step];
        weights.request(filters, run, step);
        Index sources[Many][TAPS];
        T sums[Many] = {};
#pragma unroll
        for (int m = 0; m < Many; ++m) {
            const Index i = min(first + m * THREADS, pixels - 1);
            const Pixel<Axes, Padding, Index> pixel(i, run, channel);
#pragma unroll
            for (int tap = 0; tap < TAPS; ++tap) {
                Index offset;
                sources[m][tap] = pixel.source(tap, offset) ? i + offset : NONE;
            }
        }
        // All values are asked for before any is used. The barriers keep the compiler from mixing the two.
        T values[Many * TAPS] = {};
        const auto gather = [&](const T* planes, Index start, Index tap_step) {
#pragma unroll
            for (int i = 0; i < Many * TAPS; ++i) {
                const Index source = sources[i / TAPS][i % TAPS];
                const T* const from = step_by(planes, start + i % TAPS * tap_step, source);
                values[i] = Padding != ZEROS || source != NONE ? *from : 0;
            }
        };
        if (run.far) gather(mixed, step * TAPS * pitch, pitch);
        const T bias = biases[index - run.inputs];
        job.await();
#pragma unroll
        for (int i = 0; i < Many * TAPS; ++i) sums[i / TAPS] += values[i];
#pragma unroll 1
        for (int c = run.far; c < channel.reads; ++c) {
            gather(stack, c * pitch, 0);
            __syncwarp();
#pragma unroll
            for (int i = 0; i < Many * TAPS; ++i)
                sums[i / TAPS] += weights.at[c - run.far][i % TAPS] * values[i];
        }
#pragma unroll
        for (int m = 0; m < Many; ++m) {
            const T sum = sums[m] + bias;
            if (first + m * THREADS < pixels) stack[index * pitch + first + m * THREADS] = sum < 0 ? 0 : sum;
        }
        job.report();
    }
}

// The adjoint of grow, last channel first. A thread owns Many pixels. For each tap it sums the gradient
// of the pixels that read its own, into that tap's plane of `unmixed`, and it adds what those sums give to
// the near channels. That completes the gradient of the channel before, which it takes through the ReLU.
// So an extra step comes first, to do that for the last channel. In the interior it stores only the taps in
// the middle of the outermost axis, which the others repeat.
template <typename T, int Axes, int Padding, int Many, typename Index>
__global__ void __launch_bounds__(THREADS, BLOCKS<T, Axes>)
    shrink(const T* __restrict__ filters, const T* __restrict__ stack, Run run, T* gradients,
           T* __restrict__ unmixed, unsigned* counters) {
    constexpr int TAPS = power_of_3(Axes);
    const Index pitch = run.pitch, pixels = run.pixels;
    __shared__ Weights<T, TAPS> weights;
    for (unsigned turn = blockIdx.x; turn < (run.count + 1) * unsigned(run.tiles.length); turn += gridDim.x) {
        const Job job(run, counters);
        const int step = job.step, member = run.count - step, index = run.first + member;
        const Index first = Index(job.tile) * (Many * THREADS) + threadIdx.x;
        const auto for_pixels = [&](auto visit) {
#pragma unroll
            for (int m = 0; m < Many; ++m)
                if (first + m * THREADS < pixels) visit(m, first + m * THREADS);
        };
        T before[Many];
        for_pixels([&](int m, Index i) { before[m] = member > 0 ? stack[(index - 1) * pitch + i] : 1; });
        if (step > 0) weights.request(filters, run, member);
        job.await();
        if (step > 0) {
            const Channel channel = run.channels[member];
            T sums[Many][TAPS];
            const auto gather = [&](int m, Index i, int mirrors) {
                const Pixel<Axes, Padding, Index> pixel(i, run, channel);
                if ((pixel.borders() & mirrors) != mirrors) return;
#pragma unroll
                for (int tap = 0; tap < TAPS; ++tap) {
                    Index offset;
                    const bool exists = pixel.reader(tap, mirrors, offset);
                    const T* const from = step_by(gradients, index * pitch + i, offset);
                    const T value = exists ? *from : 0;
                    sums[m][tap] = mirrors ? sums[m][tap] + value : value;
                }
            };
#pragma unroll
            for (int m = 0; m < Many; ++m) gather(m, min(first + m * THREADS, pixels - 1), 0);
            for_pixels([&](int m, Index i) {
#pragma unroll
                for (int mirrors = 1; mirrors < 1 << Axes; ++mirrors) gather(m, i, mirrors);
                const bool is_inside = run.interior.holds(i);
#pragma unroll
                for (int tap = 0; tap < TAPS; ++tap)
                    if (side_of(tap, Axes - 1) == 0 || !is_inside)
                        unmixed[(member * TAPS + tap) * pitch + i] = sums[m][tap];
            });
#pragma unroll 1
            for (int c = run.far; c < channel.reads; ++c) {
                T totals[Many] = {};
#pragma unroll
                for (int i = 0; i < TAPS * Many; ++i)
                    totals[i % Many] += weights.at[c - run.far][i / Many] * sums[i % Many][i / Many];
                // No other thread adds here meanwhile. An atomic only spares the wait for the old value.
                for_pixels([&](int m, Index i) { atomicAdd(gradients + c * pitch + i, totals[m]); });
            }
        }
        for_pixels([&](int m, Index i) {
            if (before[m] == 0) gradients[(index - 1) * pitch + i] = 0;
        });
        job.report();
    }
}
