// Just enough CUDA for g++ to build our kernels for the host. scheduler.cpp runs their threads.
// This file includes no header, because reading <math.h> takes g++ longer than building a kernel.
#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)

using size_t = decltype(sizeof 0);

extern "C" {
extern struct ShimIndex {
    unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;
void shim_wait_for_block();
void shim_wait_for_warp();
const unsigned long long* shim_exchange(unsigned long long bits);
}

namespace shim {

constexpr unsigned WARP = 32;

// `Number<T>::promoted` exists only for the built-in number types.
template <typename T, bool = __is_class(T)> struct Number {};
template <typename T> struct Number<T, false> {
    using promoted = double;
};

template <typename To, typename From> To bit_cast(From from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

template <typename T> T value_of_lane(T own, unsigned lane) {
    return bit_cast<T>(shim_exchange(bit_cast<unsigned long long>(own))[lane % WARP]);
}

// As in a real launch, each argument is raw bytes that the kernel takes for its parameter's type.
template <auto Kernel, typename = decltype(Kernel)> struct Entry;
template <auto Kernel, typename... P> struct Entry<Kernel, void (*)(P...)> {
    template <int... I> static void call(void** arguments) { Kernel(*static_cast<P*>(arguments[I])...); }
    static void run(void** arguments) { call<__integer_pack(int(sizeof...(P)))...>(arguments); }
    static constexpr size_t sizes[] = {sizeof(P)..., 0};
};

}  // namespace shim

// The C library's functions, with CUDA's overloads for float and for other mixes of types.
#define SHIM_UNARY(name)                              \
    extern "C" double name(double);                   \
    extern "C" float name##f(float);                  \
    inline float name(float x) { return name##f(x); } \
    template <typename A> typename shim::Number<A>::promoted name(A x) { return name(double(x)); }
#define SHIM_BINARY(name)                                                            \
    extern "C" double name(double, double);                                          \
    extern "C" float name##f(float, float);                                          \
    inline float name(float x, float y) { return name##f(x, y); }                    \
    template <typename A, typename B, typename = typename shim::Number<B>::promoted> \
    typename shim::Number<A>::promoted name(A x, B y) { return name(double(x), double(y)); }
// clang-format off
SHIM_UNARY(exp) SHIM_UNARY(exp2) SHIM_UNARY(expm1) SHIM_UNARY(log) SHIM_UNARY(log2) SHIM_UNARY(log10)
SHIM_UNARY(log1p) SHIM_UNARY(sqrt) SHIM_UNARY(cbrt) SHIM_UNARY(erf) SHIM_UNARY(erfc) SHIM_UNARY(fabs)
SHIM_UNARY(sin) SHIM_UNARY(cos) SHIM_UNARY(tan) SHIM_UNARY(asin) SHIM_UNARY(acos) SHIM_UNARY(atan)
SHIM_UNARY(sinh) SHIM_UNARY(cosh) SHIM_UNARY(tanh) SHIM_UNARY(asinh) SHIM_UNARY(acosh) SHIM_UNARY(atanh)
SHIM_UNARY(floor) SHIM_UNARY(ceil) SHIM_UNARY(trunc) SHIM_UNARY(rint) SHIM_UNARY(round)
SHIM_BINARY(pow) SHIM_BINARY(atan2) SHIM_BINARY(hypot) SHIM_BINARY(fmod) SHIM_BINARY(fmin)
SHIM_BINARY(fmax) SHIM_BINARY(copysign)
// clang-format on
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
template <typename T, typename = typename shim::Number<T>::promoted> T abs(T x) { return x <= 0 ? 0 - x : x; }
template <typename T> bool isnan(T x) { return __builtin_isnan(+x); }
template <typename T> bool isinf(T x) { return __builtin_isinf(+x); }
template <typename T> bool isfinite(T x) { return __builtin_isfinite(+x); }
template <typename T> bool signbit(T x) { return __builtin_signbit(+x); }
template <typename T> T min(T a, T b) { return b < a ? b : a; }
template <typename T> T max(T a, T b) { return a < b ? b : a; }

inline unsigned __float_as_uint(float value) { return shim::bit_cast<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return shim::bit_cast<float>(bits); }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}
inline float __fmul_rn(float a, float b) { return a * b; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

// Only one thread runs at a time, so plain reads and writes are atomic.
inline void __threadfence() {}
template <typename T> T atomicAdd(T* to, T value) {
    const T before = *to;
    return *to = before + value, before;
}
template <typename T> T atomicMax(T* to, T value) {
    const T before = *to;
    return *to = max(before, value), before;
}

inline void __syncthreads() { shim_wait_for_block(); }
inline void __syncwarp() { shim_wait_for_warp(); }
template <typename T> T __shfl_sync(unsigned, T value, int lane) { return shim::value_of_lane(value, lane); }
template <typename T> T __shfl_xor_sync(unsigned, T value, int mask) {
    return shim::value_of_lane(value, threadIdx.x ^ mask);
}
inline unsigned __ballot_sync(unsigned, bool vote) {
    const unsigned long long* votes = shim_exchange(vote);
    unsigned ayes = 0;
    for (unsigned lane = 0; lane < shim::WARP; ++lane) ayes |= unsigned(votes[lane]) << lane;
    return ayes;
}
inline unsigned __match_any_sync(unsigned, int value) {
    const unsigned long long* values = shim_exchange(unsigned(value));
    unsigned peers = 0;
    for (unsigned lane = 0; lane < shim::WARP; ++lane)
        peers |= unsigned(values[lane] == unsigned(value)) << lane;
    return peers;
}

// This follows the kernel's source, and exports one thread's work and the sizes of the parameters.
// On a GPU the float16 conversions are single instructions.
#define SHIM_ENTRY(...)                                                                                   \
    inline tg::float16::float16(float value) : bits(shim::bit_cast<unsigned short>(_Float16(value))) {}   \
    inline tg::float16::operator float() const { return shim::bit_cast<_Float16>(bits); }                 \
    extern "C" {                                                                                          \
    [[gnu::visibility("default")]] auto run_thread = shim::Entry<&__VA_ARGS__>::run;                      \
    [[gnu::visibility("default")]] auto parameter_sizes = shim::Entry<&__VA_ARGS__>::sizes;               \
    }
