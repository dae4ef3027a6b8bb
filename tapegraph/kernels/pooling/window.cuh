// Windows over one to three spatial axes of an array (planes, *spatial). The kinds of pooling, and
// convolution, differ only in the types of their axes, which say where windows start and end.
// window.py builds these types and fills in Sizes.
#include "../../backend/common.cuh"

struct Sizes {
    Divider input[3], output[3];  // fewer axes are led by axes of length 1
    long long table_at[3];        // where each axis's part starts in a row of the table
    long long table_stride;       // between the planes' rows; 0 if they share one
};

// One axis's part of one plane's row of the table.
template <typename Index> struct Line {
    const int* __restrict__ table;
    Index at, windows;
    __device__ const int* entry(Index i) const { return step_by(table, at, i); }
};

// In each axis type, a window has at most STEPS elements, DILATION apart. last(i) is the last window
// to start at or before element i, and a thread's elements lie in at most REACH windows up to there.
// distance<N>(i, back) is from the start of window last(i + N - 1) - back to i, a multiple of N.
//
// These kernels are bound by integer instructions before memory. So a window's shape is fixed at compile
// time, which unrolls its loops, and most tests of what a window reads are settled then too.
template <int Steps, int Stride, int Padding, int Dilation, bool Overhangs, int Reach> struct Sliding {
    static constexpr int STEPS = Steps, DILATION = Dilation, REACH = Reach;
    static constexpr bool OVERHANGS = Overhangs, IS_FIXED_WIDTH = true;
    template <int N> static constexpr bool HAS_FIXED_DISTANCES = N % Stride == 0;

    template <typename Index> __device__ static Index start(Line<Index>, Index o) {
        return o * Stride - Padding;
    }
    template <typename Index> __device__ static int steps(Line<Index>, Index) { return Steps; }
    template <typename Index> __device__ static Index last(Line<Index>, Index i) {
        return sizeof(Index) == 4 ? Index(unsigned(i + Padding) / Stride) : (i + Padding) / Stride;
    }
    template <int N, typename Index> __device__ static int distance(Line<Index> line, Index i, int back) {
        const Index end = (HAS_FIXED_DISTANCES<N> ? 0 : i) + N - 1;
        return int(end - start(line, last(line, end))) + back * Stride - (N - 1);
    }
};

// Its line holds each window's start. Each window's stop follows, unless IsFixedWidth. Then comes last(i) for
// each i, if the `Layout` in window.py `has_lasts`.
template <int Steps, bool IsFixedWidth, int Reach> struct Tabled {
    static constexpr int STEPS = Steps, DILATION = 1, REACH = Reach;
    static constexpr bool OVERHANGS = false, IS_FIXED_WIDTH = IsFixedWidth;
    template <int N> static constexpr bool HAS_FIXED_DISTANCES = false;

    template <typename Index> __device__ static Index start(Line<Index> line, Index o) {
        return *line.entry(o);
    }
    template <typename Index> __device__ static int steps(Line<Index> line, Index o) {
        return IsFixedWidth ? Steps : o < 0 ? 0 : *line.entry(line.windows + o) - *line.entry(o);
    }
    template <typename Index> __device__ static Index last(Line<Index> line, Index i) {
        return *line.entry((IsFixedWidth ? 1 : 2) * line.windows + i);
    }
    template <int N, typename Index> __device__ static int distance(Line<Index> line, Index i, int back) {
        const Index o = last(line, i + N - 1);
        return i - (o >= back ? line.entry(o)[-back] : 0);
    }
};

using Unit = Sliding<1, 1, 0, 1, false, 1>;

// Calls visit(k) for k from 0 up to count. With Unroll, it goes on up to Most.
template <bool Unroll, int Most, typename Visit> __device__ void count_up(int count, Visit visit) {
    if constexpr (Unroll) {
#pragma unroll
        for (int k = 0; k < Most; ++k) visit(k);
    } else {
        for (int k = 0; k < count; ++k) visit(k);
    }
}

// 0 <= i < length, in one comparison.
template <typename Index> __device__ bool is_below(Index i, Index length) {
    if constexpr (sizeof(Index) == 4) return unsigned(i) < unsigned(length);
    else return static_cast<unsigned long long>(i) < length;
}

// Whether a window of `steps` reads the element at `distance` from its start.
template <typename Axis> __device__ bool is_step(int distance, int steps) {
    return (unsigned(distance) / Axis::DILATION < steps) & (unsigned(distance) % Axis::DILATION == 0);
}

template <bool IsFirst, typename First, typename Second> struct Either {
    using type = First;
};
template <typename First, typename Second> struct Either<false, First, Second> {
    using type = Second;
};

// A tap is a place in a window, in row-major order.
template <int Axes, typename Z, typename Y, typename X> struct Geometry {
    static constexpr int TAPS = Z::STEPS * Y::STEPS * X::STEPS;
    static constexpr int COLOURS =
        Z::REACH * Y::REACH * X::REACH;  // the most windows over a thread's elements
    static constexpr int MAX_UNROLLED = 32;
    static constexpr int OUTER = Axes == 3 ? 0 : 1;  // the outermost of two or three axes
    using Outer = typename Either<Axes == 3, Z, Y>::type;

    __device__ static int tap(int kz, int ky, int kx) { return (kz * Y::STEPS + ky) * X::STEPS + kx; }

    // An element of the input or of the output: from its flat index, and then `skip` planes on. What
    // points in several planes have in common, the compiler works out once.
    template <typename Index> struct Point {
        Index plane, at[3] = {}, inputs[3] = {1, 1, 1}, outputs[3] = {1, 1, 1};
        const Sizes& sizes;
        const int* table;

        __device__ Point(Index flat, Index skip, const Divider (&lengths)[3], const Sizes& sizes,
                         const int* tables)
            : sizes(sizes), table(tables) {
#pragma unroll
            for (int axis = 2; axis >= 3 - Axes; --axis) {
                at[axis] = lengths[axis].take_from(flat);
                inputs[axis] = sizes.input[axis].length;
                outputs[axis] = sizes.output[axis].length;
            }
            plane = flat + skip;
        }
        __device__ Line<Index> along(int axis) const {
            return {table, plane * Index(sizes.table_stride) + Index(sizes.table_at[axis]), outputs[axis]};
        }
        __device__ Index input_size() const { return inputs[0] * inputs[1] * inputs[2]; }
        __device__ Index output_size() const { return outputs[0] * outputs[1] * outputs[2]; }
    };

    // The window of one output element.
    template <typename Index> struct Window : Point<Index> {
        Index start[3];
        int steps[3];

        __device__ Window(Index flat, Index skip, const Sizes& sizes, const int* tables)
            : Point<Index>(flat, skip, sizes.output, sizes, tables) {
            locate<Z>(0), locate<Y>(1), locate<X>(2);
        }

        // Calls visit(tap, value) on every step in the plane that starts at x[plane], in order.
        // In the padding the value is `fill`.
        template <typename T, typename A, typename Visit>
        __device__ void for_taps(const T* x, Index plane, A fill, Visit visit) const {
            constexpr bool UNROLL = TAPS <= MAX_UNROLLED;
            count_up<UNROLL, Z::STEPS>(steps[0], [&](int kz) {
                count_up<UNROLL, Y::STEPS>(steps[1], [&](int ky) {
                    count_up<UNROLL, X::STEPS>(
                        steps[2], [&](int kx) { visit(tap(kz, ky, kx), read(x, plane, fill, kz, ky, kx)); });
                });
            });
        }

        // The same, on every 32nd step from the lane-th. Carrying between the axes avoids most divisions.
        template <typename T, typename A, typename Visit>
        __device__ void for_lane_taps(int lane, const T* x, Index plane, A fill, Visit visit) const {
            const int width = steps[2], rows_a_turn = WARP / width, columns_a_turn = WARP % width;
            int row = lane / width, kx = lane % width;
#pragma unroll 4
            while (row < steps[0] * steps[1]) {
                const int kz = Axes == 3 ? row / steps[1] : 0, ky = row - kz * steps[1];
                visit(tap(kz, ky, kx), read(x, plane, fill, kz, ky, kx));
                kx += columns_a_turn;
                row += rows_a_turn + (kx >= width);
                kx -= kx >= width ? width : 0;
            }
        }

        __device__ int first_real_tap() const {
            return tap(first_real<Z>(0), first_real<Y>(1), first_real<X>(2));
        }

        __device__ Index offset_of_tap(unsigned tap) const {
            const unsigned row = tap / X::STEPS, kz = Axes == 3 ? row / Y::STEPS : 0;
            return row_offset(kz, row - kz * Y::STEPS) + int(tap % X::STEPS) * X::DILATION;
        }

        // Windows that lie side by side on the other axes share no element if this is the same.
        __device__ int inner_colour() const {
            const unsigned y = Axes == 3 ? this->at[1] : 0, x = this->at[2];
            return y % Y::REACH * X::REACH + x % X::REACH;
        }

      private:
        template <typename Axis> __device__ void locate(int axis) {
            start[axis] = Axis::start(this->along(axis), this->at[axis]);
            steps[axis] = Axis::steps(this->along(axis), this->at[axis]);
        }
        template <typename Axis> __device__ Index position(int axis, int k) const {
            return start[axis] + Index(k) * Axis::DILATION;
        }
        template <typename Axis> __device__ int first_real(int axis) const {
            return Axis::OVERHANGS && start[axis] < 0
                       ? unsigned(Axis::DILATION - 1 - start[axis]) / Axis::DILATION
                       : 0;
        }
        template <typename Axis> __device__ bool holds(int axis, int k) const {
            return (k < steps[axis]) &
                   (!Axis::OVERHANGS | is_below(position<Axis>(axis, k), this->inputs[axis]));
        }
        __device__ Index row_offset(int kz, int ky) const {
            return (position<Z>(0, kz) * this->inputs[1] + position<Y>(1, ky)) * this->inputs[2] + start[2];
        }
        template <typename T, typename A>
        __device__ A read(const T* x, Index plane, A fill, int kz, int ky, int kx) const {
            const T* row = step_by(x, plane, row_offset(kz, ky));
            return holds<Z>(0, kz) & holds<Y>(1, ky) & holds<X>(2, kx) ? A(row[kx * X::DILATION]) : fill;
        }
    };

    // How one window meets a thread's Width elements. The other members mean nothing unless it `exists`.
    template <typename Index, int Width> struct Meeting {
        bool exists;
        Index last;           // the offset in the output plane of the last window in this one's row
        int back;             // how far before that this one is
        int row_tap;          // its first tap in the elements' row
        int distance, steps;  // along that row

        template <typename A, typename T> __device__ A read(const T* y, Index plane, A fill) const {
            return exists ? A(step_by(y, plane, last)[-back]) : fill;
        }
        __device__ bool reads(int v) const { return is_step<X>(distance + v, steps); }
        __device__ int tap(int v) const { return row_tap + unsigned(distance + v) / X::DILATION; }
        __device__ bool is_tap(int v, int some_tap) const {
            const unsigned kx = some_tap - row_tap;
            if constexpr (X::template HAS_FIXED_DISTANCES<Width>) {
                return reads(v) & (kx == (distance + v) / X::DILATION);
            } else {  // by way of a bit, as `element == v` would be compiled to a slow indexed access
                const unsigned element = kx * X::DILATION - distance;
                return (unsigned(kx < X::STEPS) << min(element, 31u)) >> v & 1;
            }
        }
    };

    // Width neighbouring input elements, from a flat index that is a multiple of Width, as are the rows.
    template <typename Index, int Width> struct Elements : Point<Index> {
        __device__ Elements(Index flat, Index skip, const Sizes& sizes, const int* tables)
            : Point<Index>(flat, skip, sizes.input, sizes, tables) {}

        // Calls visit(meeting) for each window that may read them.
        template <typename Visit> __device__ void for_windows(Visit visit) const {
            for_covering<Z, 1>(0, [&](bool has_z, Index z, int z_back, int dz, int z_steps) {
                for_covering<Y, 1>(1, [&](bool has_y, Index y, int y_back, int dy, int y_steps) {
                    const bool has_row = has_z & is_step<Z>(dz, z_steps) & has_y & is_step<Y>(dy, y_steps);
                    const Index row = ((z - z_back) * this->outputs[1] + y - y_back) * this->outputs[2];
                    const int row_tap = tap(unsigned(dz) / Z::DILATION, unsigned(dy) / Y::DILATION, 0);
                    for_covering<X, Width>(2, [&](bool has_x, Index x, int back, int dx, int steps) {
                        visit(
                            Meeting<Index, Width>{bool(has_row & has_x), row + x, back, row_tap, dx, steps});
                    });
                });
            });
        }

      private:
        template <typename Axis, int N, typename Visit>
        __device__ void for_covering(int axis, Visit visit) const {
            const Line<Index> line = this->along(axis);
            const Index i = this->at[axis], last = Axis::last(line, i + N - 1);
            count_up<COLOURS <= MAX_UNROLLED, Axis::REACH>(Axis::REACH, [&](int back) {
                const bool exists = is_below(last - back, this->outputs[axis]);
                const int distance = Axis::template distance<N>(line, i, back);
                visit(exists, last, back, distance, Axis::steps(line, last - back));
            });
        }
    };
};
