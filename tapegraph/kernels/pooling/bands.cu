// Max pooling over windows that a table lists, by way of shared memory. See bands.py.
#include "window.cuh"

#include "../../backend/streaming.cuh"

constexpr int MAX_BLOCK = 768;
// Both kernels wait on memory, so their launch bounds keep the registers as few as will do without spilling.
template <typename G> constexpr int POOL_BLOCKS = G::TAPS <= 4 ? RESIDENT_THREADS / 1024 : 1;

// A plane has `count` bands, each of Turns * Depth rows of `lines` windows. A *job* is one window in the
// first Depth rows, and those below it at every Depth rows. One word holds its winners.
struct Bands {
    Divider count, lines;
};

// The bits that a tap needs.
__device__ constexpr int bits_for(int taps) { return taps <= 2 ? 1 : 1 + bits_for((taps + 1) / 2); }

// The block's rows of windows, from `first` up to `stop`, and the thread's job among them. The job's window
// at turn t lies in row first + row + t * Depth. IsWhole says that this is the plane's only band, so that its
// ends are known without a read of the table.
template <typename G, int Turns, int Depth, bool IsWhole, typename Index> struct Band {
    using Outer = typename G::Outer;
    static constexpr int BITS = bits_for(G::TAPS), LISTED = (Turns + 1) * Depth + 1;
    // The constructor divides these two, which leaves the job's first row in the band, and the plane. Threads
    // that only fill up the last warp have row >= Depth.
    int row = threadIdx.x;
    Index plane = blockIdx.x;
    const int jobs, number;  // the band's count of jobs, and its number in the plane
    typename G::template Window<Index> window;
    const Index rows = window.outputs[G::OUTER], length = window.inputs[G::OUTER];
    const Index first = Index(number) * Turns * Depth,
                stop = IsWhole ? rows : min(first + Turns * Depth, rows);
    const Index word_at = Index(blockIdx.x) * jobs + threadIdx.x;
    const Index output_at = (plane * rows + first) * (jobs / Depth) + threadIdx.x;
    // In shared memory: where each row of windows starts, from turn -1 to `stop`, and then where each ends.
    int* const listed;

    __device__ Band(const Bands& bands, const Sizes& sizes, const int* table, int* listed)
        : jobs(Depth * bands.lines.length),
          number(IsWhole ? 0 : bands.count.take_from(plane)),
          window(bands.lines.take_from(row), plane, sizes, table),
          listed(listed) {}

    // Where a row of windows starts. Rows that do not exist lie outside the plane.
    __device__ Index start_of(Index row) const {
        if (row <= 0) return row * Outer::STEPS;
        return row >= rows ? length : Outer::start(window.along(G::OUTER), row);
    }

    // The offset in the plane of a place along its outermost axis.
    __device__ Index offset_of(Index place) const {
        return min(place, length) * (G::OUTER == 0 ? window.inputs[1] : 1) * window.inputs[2];
    }

    // Fills `listed`. Rows past `last` repeat it.
    __device__ void list_rows(Index last) const {
#pragma unroll 1
        for (int i = threadIdx.x; i < LISTED; i += blockDim.x) {
            const Index row = min(first - Depth + i, last);
            listed[i] = start_of(row);
            listed[LISTED + i] =
                listed[i] + (is_below(row, rows) ? Outer::steps(window.along(G::OUTER), row) : 0);
        }
    }

    // Whether the job has a window at this turn. The last band may be short.
    __device__ bool has(int turn) const { return turn * Depth < int(stop - first) - row; }

    __device__ void move_to(int turn) {
        const int* const entry = listed + row + (turn + 1) * Depth;
        window.start[G::OUTER] = entry[0];
        if constexpr (!Outer::IS_FIXED_WIDTH) window.steps[G::OUTER] = entry[LISTED] - entry[0];
    }

    template <typename T> __device__ const T* output(const T* y, int turn) const {
        return step_by(y, output_at, Index(turn * jobs));
    }
};

// A block copies what its band reads, which is at most Room elements. A thread then owns a job.
template <typename T, typename G, int Turns, int Depth, bool IsWhole, int Room, int Width, typename Index>
__global__ void __launch_bounds__(1024, POOL_BLOCKS<G>)
    pool_band(const T* __restrict__ x, const int* __restrict__ table, Sizes sizes, Bands bands,
              T* __restrict__ y, unsigned* __restrict__ words) {
    using A = tg::Acc<T>;
    using Work = Band<G, Turns, Depth, IsWhole, Index>;
    __shared__ Pack<T, Width> packs[Room / Width];
    __shared__ int listed[2 * Work::LISTED];
    Work band(bands, sizes, table, listed);
    const Index offset = band.offset_of(band.start_of(band.first));
    const Index end = band.offset_of(band.start_of(band.stop - (band.stop < band.rows)) + G::Outer::STEPS);
    const T* const from = x + (band.plane * band.window.input_size() + offset);
#pragma unroll 1
    for (int i = threadIdx.x; i * Width < end - offset; i += blockDim.x)
        fetch<Width>(packs[i].at, from + i * Width);
    end_batch();
    band.list_rows(band.stop - 1);
    await_batches<0>();
    __syncthreads();
    if (band.row >= Depth) return;

    unsigned word = 0;
#pragma unroll
    for (int t = 0; t < Turns; ++t) {
        Largest<A> largest;
        const auto offer = [&](int tap, A value) {
            if (tap == 0) largest = {value, 0};
            else largest.offer(value, tap);
        };
        band.move_to(t);
        band.window.for_taps(reinterpret_cast<const T*>(packs), -offset, largest.neutral(), offer);
        word += unsigned(largest.place) << t * Work::BITS;
        if (band.has(t)) in_place(band.output(y, t)) = largest.value;
    }
    words[band.word_at] = word;
}

// The adjoint. A block owns the elements from its band's start to the next one's, and a thread adds a job's
// values at their winners. A window's *colour* is its position modulo REACH along each axis, so windows of
// one colour never overlap. The colours go one after another, which needs no atomics and makes results
// repeat. The last rows of the band before may have winners in this one, and count as turn -1.
template <typename T, typename G, int Turns, int Depth, bool IsWhole, int Room, int Width, typename Index>
__global__ void __launch_bounds__(MAX_BLOCK, RESIDENT_THREADS / MAX_BLOCK)
    unpool_band(const T* __restrict__ y, const unsigned* __restrict__ words, const int* __restrict__ table,
                Sizes sizes, Bands bands, T* __restrict__ x) {
    using A = tg::Acc<T>;
    using Work = Band<G, Turns, Depth, IsWhole, Index>;
    constexpr int BITS = Work::BITS, REACH = G::Outer::REACH, FIRST = IsWhole ? 0 : -1;
    // After the band, each thread has a spare element for winners that lie in another band.
    __shared__ Pack<A, Width> packs[(Room + MAX_BLOCK) / Width];
    __shared__ int listed[2 * Work::LISTED];
    const int most = IsWhole ? sizes.input[0].length * sizes.input[1].length * sizes.input[2].length : Room;
#pragma unroll 1
    for (int i = threadIdx.x; i * Width < most; i += blockDim.x) packs[i] = {};

    // No barrier lies between these reads of global memory, so their latencies overlap.
    Work band(bands, sizes, table, listed);
    const bool is_job = band.row < Depth, reaches_in = is_job && band.number > 0 && band.row > Depth - REACH;
    const unsigned word = is_job ? words[band.word_at] : 0;
    const unsigned word_before = reaches_in ? words[band.word_at - band.jobs] : 0;
    A values[Turns + 1];
#pragma unroll
    for (int t = FIRST; t < Turns; ++t)
        values[t + 1] = (t < 0 ? reaches_in : band.has(t)) ? A(*band.output(y, t)) : 0;
    band.list_rows(band.stop);
    __syncthreads();

    const Index offset = IsWhole ? 0 : band.offset_of(listed[Depth]);
    const int elements = band.offset_of(IsWhole ? band.length : listed[Work::LISTED - 1]) - offset;
    const int own_colour = is_job ? band.window.inner_colour() * REACH + int(unsigned(band.row) % REACH) : -1;
    A* places[Turns + 1];
    if (is_job) {
#pragma unroll
        for (int t = FIRST; t < Turns; ++t) {
            band.move_to(t);
            const unsigned tap = (t < 0 ? word_before >> (Turns - 1) * BITS : word >> t * BITS) % (1 << BITS);
            const unsigned place = band.window.offset_of_tap(tap) - offset;
            places[t + 1] = reinterpret_cast<A*>(packs) + (place < elements ? place : Room + threadIdx.x);
        }
    }
#pragma unroll
    for (int colour = 0; colour < G::COLOURS; ++colour) {
        if (colour == own_colour) {
#pragma unroll
            for (int t = FIRST; t < Turns; ++t) values[t + 1] += colour ? *places[t + 1] : 0;
#pragma unroll
            for (int t = FIRST; t < Turns; ++t) *places[t + 1] = values[t + 1];
        }
        __syncthreads();
    }

    T* const to = x + (band.plane * band.window.input_size() + offset);
#pragma unroll 1
    for (int i = threadIdx.x; i * Width < elements; i += blockDim.x) {
        const Pack<A, Width> sum = packs[i];
        Pack<T, Width> result;
#pragma unroll
        for (int v = 0; v < Width; ++v) result.at[v] = sum.at[v];
        store(to + i * Width, result);
    }
}

// A thread owns one of a plane's `windows`, and takes its winner out of its job's word.
template <typename Index>
__global__ void unpack(const unsigned* __restrict__ words, Index windows, Index bands, int jobs, int turns,
                       int bits, unsigned char* __restrict__ winners, Index size) {
    for (Index i : tg::each(size)) {
        const Index turn = i % windows / jobs, job = i % windows % jobs,
                    band = i / windows * bands + turn / turns;
        winners[i] = (words[band * jobs + job] >> turn % turns * bits) % (1u << bits);
    }
}
