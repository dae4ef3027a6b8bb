// Evaluates a B-spline, or a derivative of one, at scattered points. Its coefficients are the pixels of
// x (batch, *lengths, channels), and the coordinates are (Dims, batch, points). A *tap* is one of the
// Order + 1 pixels along each axis that a point's value depends on.
#include "../../backend/common.cuh"

enum { NEAREST, MIRROR, REFLECT, WRAP, BOUNDED };  // as `BORDERS` in sampling.py
constexpr double FAR = 0x1p52;                     // beyond which a double has no fraction

struct Grid {
    long long lengths[3];
    int derivatives[3];
    Divider points, channels;
};

// The pixel that stands at `place` when an axis is extended without end.
template <int Border> __device__ long long folded(long long place, long long length) {
    if (0 <= place && place < length) return place;
    if (Border == NEAREST || length == 1) return place < 0 ? 0 : length - 1;
    const long long period = Border == WRAP ? length : Border == REFLECT ? 2 * length : 2 * length - 2;
    place %= period;
    if (place < 0) place += period;
    return place < length ? place : period - place - (Border == REFLECT);
}

// De Boor's recurrence: each degree moves a share of every weight to the next tap. For a derivative the
// last degrees take differences instead.
template <int Order, typename T> __device__ void weigh(T fraction, int derivative, T* weights) {
    weights[0] = derivative <= Order;
#pragma unroll
    for (int degree = 1; degree <= Order; ++degree) {
        const bool differs = degree > Order - derivative;
        weights[degree] = 0;
#pragma unroll
        for (int k = degree - 1; k >= 0; --k) {
            const T share = weights[k] * (differs ? 1 : (fraction + (degree - 1 - k)) * (T(1) / degree));
            weights[k + 1] += share;
            weights[k] = differs ? -share : weights[k] - share;
        }
    }
}

template <typename T, int Dims, int Order, int Border, typename Index> struct Taps {
    static constexpr int WIDTH = Order + 1;
    static constexpr int COUNT = WIDTH * (Dims > 1 ? WIDTH : 1) * (Dims > 2 ? WIDTH : 1);
    Index rows[Dims][WIDTH];  // whose sum over the axes is a pixel's number in the whole batch
    T weights[Dims][WIDTH];
    bool exists = true;

    template <typename R> __device__ Taps(const R* coordinates, Index total, Index point, const Grid& grid) {
        Index stride = 1;
#pragma unroll
        for (int axis = Dims - 1; axis >= 0; --axis) {
            const long long length = grid.lengths[axis];
            double at = coordinates[axis * total + point];
            exists &= Border == BOUNDED ? 0 <= at && at <= length - 1 : at == at;
            at = fmin(fmax(at, -FAR), FAR) + (Order % 2 ? 0 : 0.5);
            // On the last pixel, the slope is that of the side on which there are values.
            const double cell = Border == BOUNDED && Order % 2 ? fmin(floor(at), length - 2.0) : floor(at);
            weigh<Order>(T(at - cell), grid.derivatives[axis], weights[axis]);
#pragma unroll
            for (int k = 0; k < WIDTH; ++k)
                rows[axis][k] = Index(folded<Border>((long long)cell - Order / 2 + k, length)) * stride;
            stride *= length;
        }
        grid.points.take_from(point);  // which leaves the image's number
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) rows[0][k] += point * stride;
    }

    // Calls visit(tap, row, weight) for each tap, in row-major order.
    template <typename Visit> __device__ void for_each(Visit visit) const {
#pragma unroll
        for (int tap = 0; tap < COUNT; ++tap) {
            Index row = 0;
            T weight = 1;
#pragma unroll
            for (int axis = 0, step = COUNT / WIDTH; axis < Dims; ++axis, step /= WIDTH)
                row += rows[axis][tap / step % WIDTH], weight *= weights[axis][tap / step % WIDTH];
            visit(tap, row, weight);
        }
    }
};

// A thread owns one channel of one of the `total` points.
template <typename T, typename R, int Dims, int Order, int Border, typename Index>
__global__ void sample(const T* __restrict__ x, const R* __restrict__ coordinates, Index total, Grid grid,
                       T* __restrict__ y, Index size) {
    const Index channels = grid.channels.length;
    for (Index i : tg::each(size)) {
        Index point = i;
        const T* plane = x + grid.channels.take_from(point);
        const Taps<T, Dims, Order, Border, Index> taps(coordinates, total, point, grid);
        T sum = 0;
        if (taps.exists)
            taps.for_each([&](int, Index row, T weight) { sum += weight * plane[row * channels]; });
        y[i] = sum;
    }
}

// Lists what the adjoint must add: terms (taps, count, channels), and the row that each goes to, or -1.
// A thread owns one channel of one of the `count` points that begin at `first`.
template <typename T, typename R, int Dims, int Order, int Border, typename Index>
__global__ void list_terms(const T* __restrict__ gy, const R* __restrict__ coordinates, Index total,
                           Grid grid, Index first, Index count, T* __restrict__ terms,
                           int* __restrict__ rows, Index size) {
    for (Index i : tg::each(size)) {
        Index point = i;
        const Index channel = grid.channels.take_from(point);
        const Taps<T, Dims, Order, Border, Index> taps(coordinates, total, first + point, grid);
        const T value = gy[first * grid.channels.length + i];
        taps.for_each([&](int tap, Index row, T weight) {
            terms[tap * size + i] = weight * value;
            if (channel == 0) rows[tap * count + point] = taps.exists ? int(row) : -1;
        });
    }
}
