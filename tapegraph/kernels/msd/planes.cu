#include "../../backend/common.cuh"
#include "../../backend/streaming.cuh"

// Matrix products on planes: a few rows of `pitch` elements, which is large and a multiple of 128.
// Both stream tiles through a ring of stages in shared memory, and keep a tile of sums in each thread.
// Neighbouring lanes read the same operand in pairs, which halves the cost of a shared load.

template <typename T> constexpr int WIDE = 16 / sizeof(T);
constexpr int GROUPS = 8;  // a thread's rows, or columns, lie this far apart

constexpr int COMBINE_BLOCK = 128, TERMS = 8;

// out (rows, pitch) = weights (rows, terms) times planes (terms, pitch), plus what it held if `adds`. A
// block owns 32 packs of GROUPS * Rows rows, and a thread two packs of Rows rows.
//
// `one` is 1. Multiplying by it frees the sums from the aligned registers that a pack needs, so that the
// compiler can keep each in another register bank than its factor.
template <typename T, int Rows, typename Index>
__global__ void __launch_bounds__(COMBINE_BLOCK, Rows <= 10 ? 3 : 2)
    combine(const T* __restrict__ weights, const T* __restrict__ planes, Index row_step, Index term_step,
            int rows, int terms, Index pitch, bool adds, T one, T* __restrict__ out, Index size) {
    constexpr int N = WIDE<T>, PACKS = (Rows + N - 1) / N, WARPS = COMBINE_BLOCK / WARP;
    struct Stage {
        Pack<T, N> planes[TERMS][WARP], weights[TERMS][GROUPS * PACKS + 1];
    };
    __shared__ Stage ring[4];
    const int t = threadIdx.x, group = t % 2 + t / WARP * 2, pack = t % WARP / 2;
    const unsigned bands = (rows + GROUPS * Rows - 1) / (GROUPS * Rows);
    for (unsigned job = blockIdx.x; job < size / COMBINE_BLOCK; job += gridDim.x) {
        const int first_row = job % bands * GROUPS * Rows, rows_left = rows - first_row;
        const Index first = Index(job / bands) * WARP * N;
        T* to = out + ((first_row + group) * pitch + first + pack * N);
        const auto for_packs = [&](auto visit) {
#pragma unroll
            for (int i = 0; i < 2 * Rows; ++i)
                if (group + i / 2 * GROUPS < rows_left)
                    visit(i, to + (i / 2 * GROUPS * pitch + i % 2 * 16 * N));
        };
        T sums[2 * Rows][N] = {};
        for_packs([&](int i, T* place) {
            const Pack<T, N> held = adds ? load<N>(place) : Pack<T, N>{};
#pragma unroll
            for (int e = 0; e < N; ++e) sums[i][e] = one * held.at[e];
        });

        const T* plane = planes + (t / WARP * pitch + first + t % WARP * N);
        const T* weight = weights + ((first_row + t / TERMS) * row_step + t % TERMS * term_step);
        int terms_left = terms;
        const auto fill = [&](Stage& stage) {
#pragma unroll
            for (int k = 0; k < TERMS; k += WARPS)
                fetch<N>(stage.planes[k + t / WARP][t % WARP].at, plane + k * pitch,
                         k + t / WARP < terms_left);
#pragma unroll
            for (int r = 0; r < Rows; r += 2) {
                T* slot = stage.weights[t % TERMS][r / N * GROUPS + t / TERMS % GROUPS].at + r % N;
                fetch<1>(slot + t / (TERMS * GROUPS), weight + r * GROUPS * row_step,
                         t % TERMS < terms_left && r * GROUPS + t / TERMS < rows_left);
            }
            plane += TERMS * pitch, weight += TERMS * term_step, terms_left -= TERMS;
        };
        stream(ring, (terms + TERMS - 1) / TERMS, fill, [&](const Stage& stage) {
#pragma unroll
            for (int k = 0; k < TERMS; ++k) {
                const Pack<T, N> x[2] = {stage.planes[k][pack], stage.planes[k][pack + 16]};
                Pack<T, N> w[PACKS];
#pragma unroll
                for (int i = 0; i < PACKS; ++i) w[i] = stage.weights[k][i * GROUPS + group];
#pragma unroll
                for (int i = 0; i < Rows * 2 * N; ++i) {  // to and fro, so that one factor always repeats
                    const int r = i / (2 * N), e = r % 2 ? 2 * N - 1 - i % (2 * N) : i % (2 * N);
                    sums[2 * r + e / N][e % N] += w[r / N].at[r % N] * x[e / N].at[e % N];
                }
            }
        });
        for_packs([&](int i, T* place) {
            Pack<T, N> result;
#pragma unroll
            for (int e = 0; e < N; ++e) result.at[e] = one * sums[i][e];
            store<N>(place, result);
        });
    }
}

constexpr int DOT_BLOCK = 256, SHARERS = 4, STAGE_PACKS = 2 * SHARERS;

// partials (parts, rows, columns) are the dot products of planes a (rows, pitch) and b (columns, pitch),
// each over one in every `parts` tiles. A block owns one part of GROUPS * Rows by GROUPS * Columns
// products. A thread owns Rows by Columns of them, and shares the tile among SHARERS lanes.
template <typename T, int Rows, int Columns, typename Index>
__global__ void __launch_bounds__(DOT_BLOCK, 1)
    dot(const T* __restrict__ a, const T* __restrict__ b, int rows, int columns, Index pitch, int parts,
        T* __restrict__ partials, Index size) {
    constexpr int N = WIDE<T>, TILE = STAGE_PACKS * N, AT_ONCE = DOT_BLOCK / STAGE_PACKS;
    struct Stage {
        Pack<T, N> halves[2][GROUPS * (Rows + Columns) + 1][SHARERS];
    };
    __shared__ Stage ring[SHARED_BYTES / sizeof(Stage) < 4 ? SHARED_BYTES / sizeof(Stage) : 4];
    const int t = threadIdx.x, sharer = t / 4 % SHARERS;
    const int row = t % 2 + t / 64 * 2, column = t / 2 % 2 + t / 16 % 4 * 2;
    const unsigned row_bands = (rows + GROUPS * Rows - 1) / (GROUPS * Rows);
    const unsigned column_bands = (columns + GROUPS * Columns - 1) / (GROUPS * Columns);
    for (unsigned job = blockIdx.x; job < size / DOT_BLOCK; job += gridDim.x) {
        const int first_column = job % column_bands * GROUPS * Columns;
        const int first_row = job / column_bands % row_bands * GROUPS * Rows,
                  part = job / column_bands / row_bands;
        const int line = t / STAGE_PACKS, pack = t % STAGE_PACKS;
        const T* from_a = a + ((first_row + line) * pitch + part * TILE + pack * N);
        const T* from_b = b + ((first_column + line) * pitch + part * TILE + pack * N);
        const int rows_left = min(rows - first_row, GROUPS * Rows) - line;
        const int columns_left = min(columns - first_column, GROUPS * Columns) - line;
        const auto fill = [&](Stage& stage) {
            const auto lines = stage.halves[pack / SHARERS] + line;
#pragma unroll
            for (int r = 0; r < GROUPS * Rows; r += AT_ONCE)
                if (r < rows_left) fetch<N>(lines[r][pack % SHARERS].at, from_a + r * pitch);
#pragma unroll
            for (int c = 0; c < GROUPS * Columns; c += AT_ONCE)
                if (c < columns_left)
                    fetch<N>(lines[GROUPS * Rows + c][pack % SHARERS].at, from_b + c * pitch);
            from_a += parts * TILE, from_b += parts * TILE;
        };
        T sums[Rows][Columns] = {};
        stream(ring, (pitch / TILE - part + parts - 1) / parts, fill, [&](const Stage& stage) {
#pragma unroll
            for (const auto& half : stage.halves) {
                Pack<T, N> x[Rows], y[Columns];
#pragma unroll
                for (int r = 0; r < Rows; ++r) x[r] = half[r * GROUPS + row][sharer];
#pragma unroll
                for (int c = 0; c < Columns; ++c) y[c] = half[(Rows + c) * GROUPS + column][sharer];
#pragma unroll
                for (int i = 0; i < N * Columns * Rows; ++i) {
                    const int e = i / (Columns * Rows), c = i / Rows % Columns,
                              r = c % 2 ? Rows - 1 - i % Rows : i % Rows;
                    sums[r][c] += x[r].at[e] * y[c].at[e];
                }
            }
        });
#pragma unroll
        for (int i = 0; i < Rows * Columns; ++i) {
            const int r = first_row + i / Columns * GROUPS + row,
                      c = first_column + i % Columns * GROUPS + column;
            const T sum =
                across_lanes<SHARERS, 4>(sums[i / Columns][i % Columns], [](T x, T y) { return x + y; });
            if (sharer == 0 && r < rows && c < columns)
                partials[(Index(part) * rows + r) * columns + c] = sum;
        }
    }
}

// Sums partials (parts, rows, terms) into the matrix that starts at out[at]. ADDERS lanes share each result.
constexpr int ADDERS = 8;
template <typename T, typename Index>
__global__ void add_parts(const T* __restrict__ partials, int parts, int rows, int terms, Index row_step,
                          Index term_step, Index at, T* __restrict__ out, Index size) {
    const Index count = Index(rows) * terms;
    for (Index i : tg::each(size)) {
        const Index result = i / ADDERS;
        T sum = 0;
#pragma unroll 16
        for (int part = i % ADDERS; part < (result < count ? parts : 0); part += ADDERS)
            sum += partials[part * count + result];
        sum = across_lanes<ADDERS>(sum, [](T x, T y) { return x + y; });
        if (i % ADDERS == 0 && result < count)
            out[at + result / terms * row_step + result % terms * term_step] = sum;
    }
}
