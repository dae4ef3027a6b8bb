// Maxima over segments, in the order in which x (rows, channels, pixels) lies in memory. See sweeping.py.
#include "../../backend/common.cuh"
#include "../../backend/streaming.cuh"

constexpr int SLOTS = 16, LINES = 6;

// A key is larger for the better candidate, by the rules of `Largest`, and is never 0. From its top bit down,
// it holds the value's rank, the place counted backwards, and the sign, which alone tells -0 from 0.
using Key = unsigned long long;
using Best = Largest<float>;
constexpr unsigned SIGN = 0x80000000u;

__device__ inline Key key_of(const Best& best) {
    const unsigned bits = __float_as_uint(best.value), is_negative = bits >> 31;
    const unsigned rank = best.value != best.value ? ~0u : is_negative ? 0 - bits : bits | SIGN;
    return Key(rank) << 32 | ~unsigned(best.place) << 1 | is_negative;
}

__device__ inline Best best_of(Key key) {
    const unsigned rank = key >> 32, magnitude = rank & SIGN ? rank - SIGN : SIGN - rank;
    return {__uint_as_float(magnitude | unsigned(key) << 31), int(~unsigned(key) >> 1)};
}

// A row is one image. Its pixels are cut into lines of `columns` tiles, about as long as the image is wide,
// and LINES lines make one of its `strips`. The channels go in `groups` of WARP. The keys are (copies, rows,
// segments, channels). Neighbouring blocks use different copies, whose count is a power of two.
struct Sweep {
    Divider columns, strips, groups, segments, channels;
    long long rows;
    int pixels, copies;
};

// A cache of each lane's best so far in the last SLOTS segments that a warp has met. A segment goes to the
// keys only when its slot is needed, or at the end. All lanes are in the same `segment`, whose best is in
// registers, and the others are in shared memory.
template <typename Index> struct Visited {
    static constexpr int NONE = -2;  // -1 is the segment of ignored pixels
    Pack<unsigned, 2> (*room)[WARP];
    Key* keys;  // the lane's in segment 0, or null if it has no channel
    Index channels;
    Best best;
    int segment = NONE, slot = 0, last_filled = 0;
    int owner = NONE;  // in lane i, the segment that has slot i

    // Moves to the segment of `pixel`. If it has no slot, it takes the one that was filled longest ago.
    __device__ void enter(int next, int pixel) {
        kept(slot) = best, segment = next;
        if (const unsigned found = __ballot_sync(ALL_LANES, owner == next)) {
            slot = __ffs(found) - 1;
            best = kept(slot);
        } else {
            slot = last_filled = (last_filled + 1u) % SLOTS;
            report(slot);
            owner = threadIdx.x == slot ? next : owner;
            best = {Best::neutral(), pixel};
        }
    }

    __device__ void report_all() {
        kept(slot) = best;
#pragma unroll 1
        for (int i = 0; i < SLOTS; ++i) report(i);
    }

  private:
    __device__ Best& kept(int i) const { return reinterpret_cast<Best&>(room[i][threadIdx.x]); }

    __device__ void report(int i) const {
        const int id = __shfl_sync(ALL_LANES, owner, i);
        if (id >= 0 && keys) atomicMax(keys + id * channels, key_of(kept(i)));
    }
};

// A block is one warp. It owns a column of tiles in a strip, and each of its lanes one channel. A tile is
// WARP pixels of WARP channels, which is read a channel at a time and transposed in shared memory.
template <typename T, typename Id, bool IsMin, int Width, typename Index>
__global__ void __launch_bounds__(WARP) sweep(const T* __restrict__ x, const Id* __restrict__ ids,
                                              Sweep sweep, unsigned long long* keys, Index size) {
    constexpr int PACKS = WARP / Width;
    __shared__ Pack<T, Width> tile[WARP][PACKS + 1];
    __shared__ Pack<unsigned, 2> room[SLOTS][WARP];
    const int lane = threadIdx.x, line = sweep.columns.length * WARP;
    const Index channels = sweep.channels.length, table = sweep.segments.length * channels;
    for (Index block = blockIdx.x; block < size / WARP; block += gridDim.x) {
        Index row = block;
        int first = sweep.columns.take_from(row) * WARP;
        first += sweep.strips.take_from(row) * LINES * line;
        const int stop = first + min(LINES * line, sweep.pixels - first);
        if (first >= stop) continue;
        const Index first_channel = sweep.groups.take_from(row) * WARP, copy = block & (sweep.copies - 1);
        const int lanes = min(channels - first_channel, Index(WARP));
        const T* const planes = x + (row * channels + first_channel) * sweep.pixels;
        Key* const own_keys = keys + ((copy * Index(sweep.rows) + row) * table + first_channel + lane);
        Visited<Index> visited{room, lane < lanes ? own_keys : nullptr, channels};

        // Starts to fetch a tile, and returns the segment of the lane's pixel in it.
        const auto request = [&](int first) -> int {
            const int pack = lane % PACKS, pixel = min(first + pack * Width, sweep.pixels - Width);
#pragma unroll
            for (int i = 0; i < PACKS; ++i) {
                const int channel = i * Width + lane / PACKS;
                if (channel < lanes)
                    fetch<Width>(tile[channel][pack].at, planes + (Index(channel) * sweep.pixels + pixel));
            }
            end_batch();
            return first + lane < sweep.pixels ? ids[row * sweep.pixels + first + lane] : -1;
        };
        int next_id = request(first);
#pragma unroll 1
        for (; first < stop; first += line) {
            const int id = next_id, before = __shfl_sync(ALL_LANES, id, lane - 1);
            // Bit i is set if the tile's pixel i lies in another segment than the pixel before.
            const unsigned borders = __ballot_sync(ALL_LANES, id != (lane ? before : visited.segment));
            await_batches<0>();
            __syncwarp();
            Pack<T, Width> packs[PACKS];
#pragma unroll
            for (int i = 0; i < PACKS; ++i) packs[i] = tile[lane][i];
            __syncwarp();
            if (first + line < stop) next_id = request(first + line);
#pragma unroll
            for (int i = 0; i < WARP; ++i) {
                const float value = packs[i / Width].at[i % Width];
                if (borders >> i & 1) visited.enter(__shfl_sync(ALL_LANES, id, i), first + i);
                visited.best.offer(IsMin ? -value : value, first + i);
            }
        }
        visited.report_all();
    }
}

// A thread owns one segment in one channel, and takes the best of its copies. An empty one still has key 0.
template <typename T, typename Place, bool IsMin, typename Index>
__global__ void read_keys(const unsigned long long* __restrict__ keys, Sweep sweep, T* __restrict__ y,
                          Place* __restrict__ winners, Index size) {
    for (Index i : tg::each(size)) {
        Index row = i;
        const Index segment = sweep.segments.take_from(row), channel = sweep.channels.take_from(row);
        const Index at =
            (row * Index(sweep.segments.length) + segment) * Index(sweep.channels.length) + channel;
        Key key = 0;
#pragma unroll 8
        for (int copy = 0; copy < sweep.copies; ++copy) key = max(key, keys[copy * size + at]);
        const Best best = best_of(key);
        y[i] = key == 0 ? 0 : IsMin ? -best.value : best.value;
        winners[i] = key == 0 ? -1 : best.place;
    }
}
