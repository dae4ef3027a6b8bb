#include "common.cuh"

// What the kernels that fused.py writes are made of. A thread owns Width neighbouring results.

// The results' axes, innermost first, and each operand's strides along them. The innermost counts threads.
template <int Operands, int Axes> struct Walk {
    Divider lengths[Axes];
    long long strides[Operands][Axes], origins[Operands];

    // For an operand that is not laid out as the results are.
    template <typename Index> __device__ Index offset(int operand, Index thread) const {
        Index at = origins[operand];
#pragma unroll
        for (int axis = 0; axis < Axes - 1; ++axis)
            at += lengths[axis].take_from(thread) * Index(strides[operand][axis]);
        return at + thread * Index(strides[operand][Axes - 1]);
    }
};

namespace as_numpy {

template <typename T> constexpr bool IS_FLOAT = T(0.5) != T(0) && T(0.5) != T(1);

template <typename T> __device__ T floor(T x) {
    if constexpr (IS_FLOAT<T>) return ::floor(x);
    else return x;
}

template <typename T> __device__ T ceil(T x) {
    if constexpr (IS_FLOAT<T>) return ::ceil(x);
    else return x;
}

template <typename T> __device__ T invert(T x) { return ~x; }
__device__ inline bool invert(bool x) { return !x; }

template <typename T> __device__ T power(T a, T b) {
    if constexpr (IS_FLOAT<T>) return b == 2 ? a * a : b == 1 ? a : pow(a, b);
    else {
        T product = 1;
        for (; b > 0; b /= 2, a *= a) product *= b % 2 ? a : 1;
        return product;
    }
}

// It has the sign of b.
template <typename T> __device__ T remainder(T a, T b) {
    T rest;
    if constexpr (IS_FLOAT<T>) rest = fmod(a, b);
    else rest = b ? a % b : 0;
    return rest != 0 && (rest > 0) != (b > 0) ? rest + b : rest;
}

template <typename T> __device__ T floor_divide(T a, T b) {
    if constexpr (IS_FLOAT<T>)
        return b == 0 ? a / b : rint((a - fmod(a, b)) / b) - (remainder(a, b) != fmod(a, b));
    else return b ? a / b - (remainder(a, b) != a % b) : 0;
}

template <typename T> __device__ T logaddexp(T a, T b) {
    return (a > b ? a : b) + log1p(a == b ? T(1) : exp(-fabs(a - b)));
}

}  // namespace as_numpy
