#include "common.cuh"

// The axes of a strided array, innermost first, with strides in elements. See `_WALK` in copying.py.
constexpr int MAX_AXES = 8;
struct Walk {
    Divider lengths[MAX_AXES];
    long long from[MAX_AXES], to[MAX_AXES], origin;
};

// For a copy whose innermost axis (columns) is not the source's (rows). A block owns one square tile of
// the two, reads it along the rows' axis and writes it along the columns', so both sides coalesce.
// The first two axes of `walk` count tiles: of columns, then of rows.
template <typename T, int Width, int Axes, int Tile, int Block, typename Index>
__global__ void __launch_bounds__(Block)
    transpose(const T* __restrict__ x, Walk walk, Index columns, Index rows, T* __restrict__ y, Index size) {
    __shared__ T tile[Tile][Tile + 1];  // the spare element spreads a column over the memory banks
    constexpr int PACKS = Tile / Width, TURNS = Tile * PACKS / Block;
    const int along = threadIdx.x % PACKS * Width, across = threadIdx.x / PACKS;
    for (Index thread : tg::each(size)) {
        Index rest = thread / Block;
        const Index column = walk.lengths[0].take_from(rest) * Tile,
                    row = walk.lengths[1].take_from(rest) * Tile;
        const Index column_stride = walk.from[0], row_stride = walk.to[1];
        Index from = walk.origin + column * column_stride + row, to = row * row_stride + column;
#pragma unroll
        for (int axis = 2; axis < Axes; ++axis) {
            const Index at = walk.lengths[axis].take_from(rest);
            from += at * Index(walk.from[axis]);
            to += at * Index(walk.to[axis]);
        }
        Pack<T, Width> values[TURNS];
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) {
            const int c = across + turn * (Block / PACKS);
            const bool is_inside = column + c < columns && row + along < rows;
            values[turn] = load<Width>(x + (is_inside ? from + c * column_stride + along : from));
        }
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) {
#pragma unroll
            for (int v = 0; v < Width; ++v)
                tile[across + turn * (Block / PACKS)][along + v] = values[turn].at[v];
        }
        __syncthreads();
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) {
            const int r = across + turn * (Block / PACKS);
            Pack<T, Width> pack;
#pragma unroll
            for (int v = 0; v < Width; ++v) pack.at[v] = tile[along + v][r];
            if (row + r < rows && column + along < columns) store(y + (to + r * row_stride + along), pack);
        }
        __syncthreads();
    }
}

// Sets the flag if a copy is not the same as its original.
template <typename T, typename Index>
__global__ void find_difference(const T* a, const T* b, int* differs, Index size) {
    for (Index i : tg::each(size)) {
        if (a[i] != b[i]) *differs = 1;
    }
}
