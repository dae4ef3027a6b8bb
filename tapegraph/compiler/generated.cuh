#include "fused.cuh"

// What the kernels that cuda_source.py writes are made of. See splits.py for lanes, cells and teams.

// Quotients and remainders of indices, which are never negative.
template <long long N> __device__ int quotient(int i) { return N >> 31 ? 0 : unsigned(i) / unsigned(N); }
template <long long N> __device__ int modulo(int i) { return N >> 31 ? i : unsigned(i) % unsigned(N); }
template <long long N> __device__ long long quotient(long long i) { return (unsigned long long)i / N; }
template <long long N> __device__ long long modulo(long long i) { return (unsigned long long)i % N; }

// Whether 0 <= i < N.
template <long long N> __device__ bool below(int i) { return unsigned(i) < N; }
template <long long N> __device__ bool below(long long i) { return (unsigned long long)i < N; }

// For a read that may fall outside its array. Its value is then not used, so any element will do.
template <long long Last> __device__ int clamped(int i) { return min(unsigned(i), unsigned(Last)); }
template <long long Last> __device__ long long clamped(long long i) { return below<Last>(i) ? i : Last; }

// Within 2 in the last place, over the whole range.
__device__ inline float divide_quickly(float a, float b) {
#ifdef __CUDA_ARCH__
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a / b;
#endif
}

// Stores a thread's lanes, in packs that are as wide as their address allows.
template <typename T, int Lanes> __device__ void store_lanes(T* to, const T (&lanes)[Lanes]) {
    constexpr int MOST = 16 / sizeof(T), EVEN = Lanes & -Lanes, WIDTH = EVEN < MOST ? EVEN : MOST;
#pragma unroll
    for (int first = 0; first < Lanes; first += WIDTH) {
        Pack<T, WIDTH> pack;
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) pack.at[k] = lanes[first + k];
        store(to + first, pack);
    }
}

// Gives each of a team's threads, which lie Apart, the team's total. The whole block must call it.
template <int How, int Team, int Apart, typename A> __device__ A across_team(A value) {
    constexpr int IN_WARP = Apart >= WARP ? 1 : Team * Apart > WARP ? WARP / Apart : Team;
    value = across_lanes<IN_WARP, Apart>(value, [](A a, A b) { return combine<How>(a, b); });
    if constexpr (Team > IN_WARP) {
        __shared__ A parts[BLOCK];
        __syncthreads();  // an earlier total may still be being read
        parts[threadIdx.x] = value;
        __syncthreads();
        const int first = threadIdx.x / (Team * Apart) * (Team * Apart) + threadIdx.x % Apart;
        value = parts[first];
#pragma unroll
        for (int member = IN_WARP; member < Team; member += IN_WARP)
            value = combine<How>(value, parts[first + member * Apart]);
    }
    return value;
}
