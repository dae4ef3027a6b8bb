#include "../../backend/common.cuh"
#include "../../backend/streaming.cuh"
#include "interior.cuh"

// The products of planes.cu on tensor cores, which keep 11 bits of each factor (TF32). If a kernel Splits,
// each factor is the sum of two such numbers, and a product takes three instructions. That is as accurate as
// float32 (Ootomo and Yokota, 2022).
//
// Warps work on their own. Each streams *strips*, 8 planes by 32 pixels, through its own ring of them.

constexpr int BLOCK = 128, WARPS = BLOCK / WARP, TILE = 8, N = 4, WIDTH = TILE * N;
using Wide = Pack<float, N>;

// The instruction multiplies a (16, 8) by b (8, 8). With g for `group()` and m for `member()`, a lane holds
//
//     a[g][m], a[g + 8][m], a[g][m + 4], a[g + 8][m + 4]        b[m][g], b[m + 4][g]
//     sums[g][2m], sums[g][2m + 1], sums[g + 8][2m], sums[g + 8][2m + 1]
__device__ inline int group() { return threadIdx.x % WARP / 4; }
__device__ inline int member() { return threadIdx.x % 4; }

__device__ inline void multiply_add(const float (&a)[4], const float (&b)[2], float (&sums)[4]) {
#if __CUDA_ARCH__ >= 800
    const auto bits = [](float x) { return __float_as_uint(x); };
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(bits(a[0])), "r"(bits(a[1])), "r"(bits(a[2])), "r"(bits(a[3])), "r"(bits(b[0])),
          "r"(bits(b[1])));
#else  // what that instruction does, for tests
    const auto of_lane = [](float x, int lane) {
        return __uint_as_float(__shfl_sync(ALL_LANES, __float_as_uint(x), lane) & 0xffffe000u);
    };
#pragma unroll 1
    for (int k = 0; k < TILE; ++k) {
        float left[2], right[2];
        for (int i = 0; i < 2; ++i) {
            left[i] = of_lane(k < 4 ? a[i] : a[i + 2], group() * 4 + k % 4);
            right[i] = of_lane(k < 4 ? b[0] : b[1], (2 * member() + i) * 4 + k % 4);
        }
        for (int i = 0; i < 4; ++i) sums[i] += left[i / 2] * right[i % 2];
    }
#endif
}

// A lane's part of a or b, where x = high + low and `high` has 11 bits. Tensor cores would truncate x, which
// biases a sum, so `high` is rounded, by Veltkamp's method. That overflows above 2^128 / 8193, about 4e34.
template <int Count> struct Factor {
    float high[Count], low[Count];

    __device__ void set(int i, float x) {
        high[i] = fma(x, -8192.f, fma(x, 8192.f, x));
        low[i] = x - high[i];
    }
};

// Adds each row of a, times b, to its `sums`. Tensor cores also cut a sum's last bits off. So split
// products start from zero, take the small terms first, and leave the long sum to ordinary additions.
template <bool Splits, int Rows, int Steps>
__device__ void add_products(const Factor<4> (&a)[Rows][Steps], const Factor<2> (&b)[Steps],
                             float (&sums)[Rows][4]) {
    float parts[Rows][4] = {};
#pragma unroll
    for (int i = 0; i < (Splits ? 2 * Steps * Rows : 0); ++i) {
        const int r = i % Rows, is_low = i / Rows % 2, k = i / Rows / 2;
        multiply_add(is_low ? a[r][k].low : a[r][k].high, is_low ? b[k].high : b[k].low, parts[r]);
    }
#pragma unroll
    for (int i = 0; i < Steps * Rows; ++i)
        multiply_add(a[i % Rows][i / Rows].high, b[i / Rows].high, (Splits ? parts : sums)[i % Rows]);
#pragma unroll
    for (int i = 0; i < (Splits ? 4 * Rows : 0); ++i) sums[i / 4][i % 4] += parts[i / 4][i % 4];
}

// A strip in shared memory. Its packs are swizzled, so that neighbouring lanes read different banks.
struct Strip {
    Wide packs[TILE * TILE];
    __device__ Wide& at(unsigned plane, unsigned pack) {
        return packs[plane % 4 * TILE + (pack ^ (plane % 2 * 4 + (plane & 2))) + plane / 4 * 4 * TILE];
    }
};

// In the interior, plane k is read as if it began at element starts[k]. See `Aliases` in planes.py.
constexpr int MAX_ALIASES = 112;
struct Aliases {
    Interior interior;
    long long starts[MAX_ALIASES];
};

// A warp's queue of strips. It must have Stages - 1 under way when it waits for the next.
template <int Stages> struct Queue {
    Strip* ring;
    int newest = Stages - 1;

    // Returns where in a strip the lane fetches.
    __device__ static int pixel() { return threadIdx.x % TILE * N; }

    // Starts to fetch a strip if it `exists`, given the address of the lane's pixel in each of its planes.
    template <typename Address> __device__ void request(bool exists, Address address) {
        newest = after(newest);
#pragma unroll
        for (int k = 0; k < TILE; k += WARP / TILE) {
            const int plane = k + threadIdx.x % WARP / TILE;
            const float* const from = address(plane);
            if (exists) fetch<N>(ring[newest].at(plane, threadIdx.x % TILE).at, from);
        }
        end_batch();
    }

    // Returns the oldest strip. The next request takes the place of the one before it.
    __device__ Strip& next() const {
        await_batches<Stages - 2>();
        __syncwarp();
        return ring[after(after(newest))];
    }

  private:
    __device__ static int after(int stage) { return stage == Stages - 1 ? 0 : stage + 1; }
};

// Adds a pack to memory that no other thread touches. An atomic only spares the wait for the old values.
__device__ inline void add_to(float* to, const Pack<float, 4>& x) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x.at[0]), "f"(x.at[1]),
                 "f"(x.at[2]), "f"(x.at[3]));
#else
    const Pack<float, 4> held = load<4>(to);
    store<4>(to, {held.at[0] + x.at[0], held.at[1] + x.at[1], held.at[2] + x.at[2], held.at[3] + x.at[3]});
#endif
}

constexpr int WEIGHT_TILES = 112, COMBINE_STAGES = 5;

// out (rows, pitch) = weights (rows, terms) times planes (terms, pitch), plus what it held if it Adds. A
// block keeps a band of Tiles * TILE rows of the weights. A warp owns those rows of out, 32 pixels at a time,
// and `parts` blocks share the pixels. Pixels are the rows of a, so each is split once.
template <int Tiles, bool Splits, bool Adds, typename Index>
__global__ void __launch_bounds__(BLOCK, 3)
    combine_tf32(const float* __restrict__ weights, const float* __restrict__ planes, int rows, int terms,
                 Index row_step, Index term_step, Index pitch, int parts, Aliases aliases,
                 float* __restrict__ out) {
    __shared__ Pack<float, 2> matrix[WEIGHT_TILES / Tiles][Tiles][WARP];
    __shared__ Strip rings[WARPS][COMBINE_STAGES];
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, bands = gridDim.x / parts;
    const int first_row = blockIdx.x % bands * Tiles * TILE, steps = (terms + TILE - 1) / TILE;
    for (int step = warp; step < steps; step += WARPS) {
#pragma unroll
        for (int i = 0; i < 2 * Tiles; ++i) {
            const int row = first_row + i / 2 * TILE + group(), term = step * TILE + i % 2 * 4 + member();
            fetch<1>(matrix[step][i / 2][lane].at + i % 2, weights + (row * row_step + term * term_step),
                     row < rows && term < terms);
        }
    }
    const Index first = Index(blockIdx.x / bands * WARPS + warp) * WIDTH,
                stride = Index(parts) * WARPS * WIDTH;
    Queue<COMBINE_STAGES> queue{rings[warp]};
    Index wanted_pixel = first + queue.pixel();
    int wanted_term = 0;
    const auto request = [&] {
        const bool is_inside = aliases.interior.holds(wanted_pixel);
        queue.request(wanted_pixel < pitch, [&](int plane) {
            const int term = min(wanted_term + plane, terms - 1);  // spare terms have no weight
            return planes + ((is_inside ? Index(aliases.starts[term]) : term * pitch) + wanted_pixel);
        });
        if ((wanted_term += TILE) >= terms) wanted_term = 0, wanted_pixel += stride;
    };
#pragma unroll
    for (int i = 0; i < COMBINE_STAGES - 1; ++i) request();
    await_batches<COMBINE_STAGES - 2>();  // the weights came with the first strip
    __syncthreads();

    for (Index pixel = first; pixel < pitch; pixel += stride) {
        float sums[Tiles][2][4] = {};
#pragma unroll 1
        for (int step = 0; step < steps; ++step) {
            Strip& strip = queue.next();
            const Wide x[2] = {strip.at(member(), group()), strip.at(member() + 4, group())};
            request();
            Factor<4> a[2][1];
#pragma unroll
            for (int i = 0; i < 8; ++i) a[i / 4][0].set(i % 4, x[i / 2 % 2].at[i / 4 * 2 + i % 2]);
#pragma unroll
            for (int j = 0; j < Tiles; ++j) {
                const Pack<float, 2> w = matrix[step][j][lane];
                Factor<2> b[1];
                b[0].set(0, w.at[0]), b[0].set(1, w.at[1]);
                add_products<Splits>(a, b, sums[j]);
            }
        }
        float* const to = out + ((first_row + 2 * member()) * pitch + pixel + group() * N);
#pragma unroll
        for (int i = 0; i < 2 * Tiles; ++i) {
            const int j = i / 2, odd = i % 2, row = j * TILE + odd;
            const Wide result = {sums[j][0][odd], sums[j][0][odd + 2], sums[j][1][odd], sums[j][1][odd + 2]};
            if (first_row + 2 * member() + row >= rows) continue;
            if constexpr (Adds) add_to(to + row * pitch, result);
            else store(to + row * pitch, result);
        }
    }
}

constexpr int DOT_STAGES = 11;

// partials (parts, rows, columns) are the dot products of planes a (rows, pitch) and b (columns, pitch), each
// over its share of the pixels. A block owns one part of Rows * 16 by Columns * 8 products. Each of its warps
// sums them all over pixels of its own.
template <int Rows, int Columns, bool Splits, typename Index>
__global__ void __launch_bounds__(BLOCK, 2)
    dot_tf32(const float* __restrict__ a, const float* __restrict__ b, int rows, int columns, Index pitch,
             int parts, Aliases aliases, float* __restrict__ partials) {
    constexpr int STRIPS = 2 * Rows + Columns, AHEAD = DOT_STAGES - 1;
    __shared__ Strip rings[WARPS][DOT_STAGES];
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, bands = gridDim.x / parts;
    const int column_bands = (columns + Columns * TILE - 1) / (Columns * TILE), part = blockIdx.x / bands;
    const int first_row = blockIdx.x % bands / column_bands * Rows * 2 * TILE;
    const int first_column = blockIdx.x % column_bands * Columns * TILE;
    const Index stride = Index(parts) * WARPS * WIDTH;
    Queue<DOT_STAGES> queue{rings[warp]};
    Index pixel = Index(part * WARPS + warp) * WIDTH + queue.pixel();
    // Where each of the block's planes starts: for pixels outside the interior, and for those inside.
    __shared__ const float* starts[2][STRIPS * TILE];
    for (int i = threadIdx.x; i < STRIPS * TILE; i += BLOCK) {
        const int column = min(first_column + i - 2 * Rows * TILE, columns - 1);
        const bool is_a = i < 2 * Rows * TILE;
        starts[0][i] = is_a ? a + min(first_row + i, rows - 1) * pitch : b + column * pitch;
        starts[1][i] = is_a || !aliases.interior.pixels ? starts[0][i] : b + aliases.starts[column];
    }
    __syncthreads();
    const auto request = [&](int strip) {  // counted from the first at `pixel`
        const Index at = pixel + strip / STRIPS * stride;
        const auto start = starts[aliases.interior.holds(at)] + strip % STRIPS * TILE;
        queue.request(at < pitch, [&](int plane) { return start[plane] + at; });
    };
    // Calls visit(step, half, value) for the lane's eight pixels of one plane of a strip.
    const auto read = [&](int strip, auto visit) {
        Strip& next = queue.next();
        const Wide x[2] = {next.at(group(), member()), next.at(group(), member() + 4)};
        request(strip + AHEAD);
#pragma unroll
        for (int i = 0; i < 2 * N; ++i) visit(i % N, i / N, x[i / N].at[i % N]);
    };
#pragma unroll
    for (int strip = 0; strip < AHEAD; ++strip) request(strip);

    float sums[Columns][Rows][4] = {};
#pragma unroll 1
    for (; pixel < pitch; pixel += stride) {
        Factor<4> left[Rows][N];
#pragma unroll
        for (int r = 0; r < 2 * Rows; ++r)
            read(r, [&](int step, int half, float x) { left[r / 2][step].set(r % 2 + 2 * half, x); });
#pragma unroll
        for (int c = 0; c < Columns; ++c) {
            Factor<2> right[N];
            read(2 * Rows + c, [&](int step, int half, float x) { right[step].set(half, x); });
            add_products<Splits>(left, right, sums[c]);
        }
    }

    // The rings now serve to add up the warps' sums.
    await_batches<0>();
    const auto shared = reinterpret_cast<Wide(*)[Columns][WARP]>(rings);
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
        __syncthreads();
#pragma unroll
        for (int c = 0; c < Columns; ++c)
            shared[warp][c][lane] = {sums[c][r][0], sums[c][r][1], sums[c][r][2], sums[c][r][3]};
        __syncthreads();
        for (int c = warp; c < Columns; c += WARPS) {
            Wide total = {};
#pragma unroll
            for (int i = 0; i < WARPS * N; ++i) total.at[i % N] += shared[i / N][c][lane].at[i % N];
#pragma unroll
            for (int i = 0; i < N; ++i) {
                const int row = first_row + (2 * r + i / 2) * TILE + group();
                const int column = first_column + c * TILE + 2 * member() + i % 2;
                if (row < rows && column < columns)
                    partials[(Index(part) * rows + row) * columns + column] = total.at[i];
            }
        }
    }
}
