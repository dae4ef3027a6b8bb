// Looks up rows of a table, and adds gradients back into them. For that the uses are sorted by row, so that
// one thread sums each element's terms, in the same order on every run. A use's *key* has its row plus 1 in
// the high half and its position in the low half, so all keys differ.
#include "../../backend/common.cuh"
#include "faults.cuh"

constexpr int TILE = 512;  // uses that are sorted together at first
constexpr int FAN = 16;    // sorted runs that one pass merges
constexpr int CHUNK = 32;  // sorted uses that are summed beforehand, if they are all of one row

__device__ inline long long key_of(int row, int position) { return (long long)(row + 1) << 32 | position; }
__device__ inline int row_of(long long key) { return int(key >> 32) - 1; }
__device__ inline int position_of(long long key) { return int(key); }

// The first place from `low` up to `high` whose key is at least `key`, or else `high`.
__device__ inline int bisect(const long long* keys, int low, int high, long long key) {
    while (low < high) {
        const int middle = low + (high - low) / 2;
        if (keys[middle] < key) low = middle + 1;
        else high = middle;
    }
    return low;
}

// Where the uses of the row at `start` end. It looks nearby first, since most rows have few.
__device__ inline int end_of_row(const long long* keys, int start, int uses) {
    const long long next = key_of(row_of(keys[start]) + 1, 0);
    int reach = 1;
    while (reach < uses - start && keys[start + reach] < next) reach *= 2;
    return bisect(keys, start + reach / 2 + 1, reach < uses - start ? start + reach : uses, next);
}

// A thread owns one pack of the result. `ids` is the indices, with -1 for one that is out of range.
template <typename T, typename I, int Width, typename Index>
__global__ void look_up(const T* __restrict__ table, const I* __restrict__ indices, const long long* fault,
                        long long code, long long rows, Divider packs, T* __restrict__ y,
                        int* __restrict__ ids, Index size) {
    for (Index i : tg::each(size)) {
        Index use = i;
        const Index pack = packs.take_from(use);
        const I row = indices[use];
        const bool exists = 0 <= row && row < rows;
        store(y + i * Width,
              exists ? load<Width>(table + (row * packs.length + pack) * Width) : Pack<T, Width>{});
        if (pack == 0) ids[use] = exists ? row : -1;
        if (pack == 0 && !exists) note(&in_place(fault), code, row, rows);
    }
}

// A thread owns one use. Its place in its sorted tile is the number of uses there that come before it.
template <typename Index>
__global__ void sort_tiles(const int* __restrict__ ids, long long* __restrict__ keys, Index size) {
    for (Index i : tg::each(size)) {
        const int first = i / TILE * TILE, end = min(first + TILE, int(size)), row = ids[i];
        int place = first;
#pragma unroll 16
        for (int other = first; other < end; ++other) place += ids[other] < row + (other < i);
        keys[place] = key_of(row, i);
    }
}

// A thread owns one key, and finds its place among the FAN sorted runs around it.
template <typename Index>
__global__ void merge_runs(const long long* __restrict__ keys, long long run, long long* __restrict__ merged,
                           Index size) {
    for (Index i : tg::each(size)) {
        const long long first = i / (FAN * run) * (FAN * run), end = min(first + FAN * run, (long long)size);
        const long long key = keys[i];
        int place = first;
        for (long long start = first; start < end; start += run)
            place += bisect(keys, start, min(start + run, end), key) - start;
        merged[place] = key;
    }
}

// A thread owns one key, for uses that a radix sort has put in order.
template <typename Index>
__global__ void keys_in_order(const int* __restrict__ ids, const int* __restrict__ order,
                              long long* __restrict__ keys, Index size) {
    for (Index i : tg::each(size)) keys[i] = key_of(ids[order[i]], order[i]);
}

template <typename A, int Width> struct Totals {
    A at[Width] = {};
    template <typename T> __device__ void add(const T* from) {
        const auto values = load<Width>(from);
#pragma unroll
        for (int k = 0; k < Width; ++k) at[k] += tg::Acc<T>(values.at[k]);
    }
    // Adds the gradients of the sorted uses from `start` up to `stop`. `gy` is at this thread's columns.
    template <typename T>
    __device__ void add_uses(const T* gy, long long length, const long long* keys, int start, int stop) {
#pragma unroll 8
        for (int i = start; i < stop; ++i) add(gy + position_of(keys[i]) * length);
    }
};

// A thread owns one pack of one chunk's sum. This shares out a row that is used very often.
template <typename T, int Width, typename Index>
__global__ void sum_chunks(const T* __restrict__ gy, const long long* __restrict__ keys, Divider packs,
                           tg::Acc<T>* __restrict__ sums, Index size) {
    for (Index i : tg::each(size)) {
        Index chunk = i;
        const Index column = packs.take_from(chunk) * Width, first = chunk * CHUNK;
        if (row_of(keys[first]) != row_of(keys[first + CHUNK - 1])) continue;
        Totals<tg::Acc<T>, Width> totals;
        totals.add_uses(gy + column, packs.length * Width, keys, first, first + CHUNK);
#pragma unroll
        for (int k = 0; k < Width; ++k) sums[i * Width + k] = totals.at[k];
    }
}

// A thread owns one pack of one sorted use. If that is its row's first, it adds them all into the table.
// With many uses for each row most of those would be idle, so with `by_row` a thread owns a pack of a row.
template <typename T, typename U, int Width, typename Index>
__global__ void add_rows(const U* table, const T* __restrict__ gy, const long long* __restrict__ keys,
                         OPTIONAL const tg::Acc<T>* __restrict__ sums, int uses, Divider packs, int padding,
                         bool averages, bool by_row, Index size) {
    const long long length = packs.length * Width;
    for (Index i : tg::each(size)) {
        Index start = i;
        const Index column = packs.take_from(start) * Width;
        const int row = by_row ? start : row_of(keys[start]);
        if (row < 0 || row == padding) continue;
        if (by_row) start = bisect(keys, 0, uses, key_of(row, 0));
        if (by_row ? start == uses || row_of(keys[start]) != row : start > 0 && row_of(keys[start - 1]) == row)
            continue;
        const int stop = end_of_row(keys, start, uses);
        const int first_chunk = (start + CHUNK - 1) / CHUNK, end_chunk = sums ? stop / CHUNK : 0;

        Totals<double, Width> totals;  // since a row may have millions of terms
        totals.add_uses(gy + column, length, keys, start,
                        first_chunk < end_chunk ? first_chunk * CHUNK : stop);
#pragma unroll 8
        for (int chunk = first_chunk; chunk < end_chunk; ++chunk) totals.add(sums + chunk * length + column);
        if (first_chunk < end_chunk) totals.add_uses(gy + column, length, keys, end_chunk * CHUNK, stop);

        auto values = load<Width>(table + row * length + column);
#pragma unroll
        for (int k = 0; k < Width; ++k)
            values.at[k] = values.at[k] + tg::Acc<U>(totals.at[k]) / (averages ? stop - start : 1);
        store(&in_place(table + row * length + column), values);
    }
}
