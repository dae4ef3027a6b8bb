// A sliding window over three spatial axes; fewer axes are led by axes of length 1.
// The fields match `Window.__array__` in window.py.
struct Window {
    long long input[3], output[3];
    int kernel[3], stride[3], padding[3], dilation[3];

    __device__ int taps() const { return kernel[0] * kernel[1] * kernel[2]; }
    __device__ long long inputs() const { return input[0] * input[1] * input[2]; }
    __device__ long long outputs() const { return output[0] * output[1] * output[2]; }
};

// An element of an array (planes, depth, height, width).
template <typename Index> struct Point {
    Index plane, at[3];

    __device__ Point(Index flat, const long long (&extent)[3]) {
#pragma unroll
        for (int axis = 2; axis >= 0; --axis) {
            const Index length = Index(extent[axis]);
            const Index rest = length == 1 ? flat : flat / length;
            at[axis] = flat - rest * length;
            flat = rest;
        }
        plane = flat;
    }
};

// Where along `axis` step `k` of window `o` reads. It may lie in the padding.
template <typename Index> __device__ Index reads(const Window& w, int axis, Index o, int k) {
    return o * w.stride[axis] - w.padding[axis] + Index(k) * w.dilation[axis];
}

template <typename Index> __device__ bool is_real(const Window& w, int axis, Index i) {
    return i >= 0 && i < Index(w.input[axis]);
}

// The offset within a plane of the input that `tap` of window `o` reads, or -1 in the padding.
template <typename Index> __device__ Index tap_offset(const Window& w, const Point<Index>& o, int tap) {
    const Index x = reads(w, 2, o.at[2], tap % w.kernel[2]);
    const Index y = reads(w, 1, o.at[1], tap / w.kernel[2] % w.kernel[1]);
    const Index z = reads(w, 0, o.at[0], tap / w.kernel[2] / w.kernel[1]);
    if (!is_real(w, 0, z) || !is_real(w, 1, y) || !is_real(w, 2, x)) return -1;
    return (z * Index(w.input[1]) + y) * Index(w.input[2]) + x;
}

// Calls visit(k, i) for each step of window `o` along `axis` that reads a real element i.
template <typename Index, typename Visit>
__device__ void for_steps(const Window& w, int axis, Index o, Visit visit) {
    for (int k = 0; k < w.kernel[axis]; ++k) {
        const Index i = reads(w, axis, o, k);
        if (is_real(w, axis, i)) visit(k, i);
    }
}

// Calls visit(k, o) for each window o along `axis` whose step k reads element `i`.
template <typename Index, typename Visit>
__device__ void for_covering(const Window& w, int axis, Index i, Visit visit) {
    const int stride = w.stride[axis], dilation = w.dilation[axis];
    const Index padded = i + w.padding[axis], last = Index(w.output[axis]) - 1;
    const Index nearest = stride == 1 ? padded : padded / stride;
    const Index span = Index(w.kernel[axis] - 1) * dilation;
    for (Index o = nearest < last ? nearest : last; o >= 0 && padded - o * stride <= span; --o) {
        const Index distance = padded - o * stride;
        if (dilation == 1) visit(int(distance), o);
        else if (distance % dilation == 0) visit(int(distance / dilation), o);
    }
}

// Calls visit(tap, offset in the input plane) for the real elements of window `o`, in row-major order.
template <typename Index, typename Visit>
__device__ void for_taps(const Window& w, const Point<Index>& o, Visit visit) {
    for_steps(w, 0, o.at[0], [&](int kz, Index z) {
        for_steps(w, 1, o.at[1], [&](int ky, Index y) {
            for_steps(w, 2, o.at[2], [&](int kx, Index x) {
                visit((kz * w.kernel[1] + ky) * w.kernel[2] + kx,
                      (z * Index(w.input[1]) + y) * Index(w.input[2]) + x);
            });
        });
    });
}

// Calls visit(tap, offset in the output plane) for the windows that read input element `i`.
template <typename Index, typename Visit>
__device__ void for_windows(const Window& w, const Point<Index>& i, Visit visit) {
    for_covering(w, 0, i.at[0], [&](int kz, Index z) {
        for_covering(w, 1, i.at[1], [&](int ky, Index y) {
            for_covering(w, 2, i.at[2], [&](int kx, Index x) {
                visit((kz * w.kernel[1] + ky) * w.kernel[2] + kx,
                      (z * Index(w.output[1]) + y) * Index(w.output[2]) + x);
            });
        });
    });
}
