// Included before every kernel. It needs no CUDA header, so NVRTC alone can compile it.
namespace tg {

// The 16-bit floats only store: they turn into float for any arithmetic.
struct float16 {
    unsigned short bits;
    float16() = default;
#ifdef __CUDA_ARCH__
    __device__ float16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
    __device__ operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
#else
    __device__ float16(float value);
    __device__ operator float() const;
#endif
};

struct bfloat16 {
    unsigned short bits;
    bfloat16() = default;
    __device__ bfloat16(float value) {
        const unsigned word = __float_as_uint(value);
        const unsigned nearest_even = word + 0x7fffu + ((word >> 16) & 1u);
        bits = value != value ? 0x7fc0u : nearest_even >> 16;
    }
    __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

template <typename T> struct Accumulator {
    using type = T;
};
template <> struct Accumulator<float16> {
    using type = float;
};
template <> struct Accumulator<bfloat16> {
    using type = float;
};

// The type in which arithmetic on T is done.
template <typename T> using Acc = typename Accumulator<T>::type;

__device__ inline float infinity() { return __uint_as_float(0x7f800000u); }

template <typename Index> struct Each {
    Index at, size;
    __device__ Each begin() const { return *this; }
    __device__ Each end() const { return *this; }
    __device__ bool operator!=(const Each&) const { return at < size; }
    // Not a plain +=, or the compiler would spend a division on unrolling a loop that mostly runs once.
    __device__ void operator++() {
        const Index step = Index(gridDim.x) * Index(blockDim.x);
        at = size - at > step ? at + step : size;
    }
    __device__ Index operator*() const { return at; }
};

// `for (auto i : tg::each(size))` shares 0 .. size - 1 among the threads, however many were launched.
template <typename Index> __device__ Each<Index> each(Index size) {
    return {Index(Index(blockIdx.x) * Index(blockDim.x) + Index(threadIdx.x)), size};
}

}  // namespace tg
