// Pieces that several of the built-in kernels use.
#define OPTIONAL  // marks an input that may be null

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

// The threads that a multiprocessor holds at once. Launch bounds must not ask for more.
#if __CUDA_ARCH__ == 750
constexpr int RESIDENT_THREADS = 1024;
#elif __CUDA_ARCH__ <= 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr int RESIDENT_THREADS = 2048;
#else
constexpr int RESIDENT_THREADS = 1536;
#endif

// A length to divide by. A 32-bit division becomes a multiplication (Granlund and Montgomery, 1994),
// which keeps index arithmetic cheaper than the memory traffic. See `divider` in common.py.
struct Divider {
    long long length;
    unsigned magic, shift;

    // Returns n % length, and leaves n / length in n.
    template <typename Index> __device__ Index take_from(Index& n) const {
        const Index whole = n;
        if constexpr (sizeof(Index) == 4) n = (__umulhi(n, magic) + unsigned(n)) >> shift;
        else n /= length;
        return whole - n * Index(length);
    }
};

// base + a + b. Summing the offsets unsigned stops the compiler from widening each to 64 bits first.
template <typename T, typename Index> __device__ const T* step_by(const T* base, Index a, Index b) {
    if constexpr (sizeof(Index) == 4) return base + int(unsigned(a) + unsigned(b));
    else return base + (a + b);
}

// N neighbouring elements that move in one instruction. Their address must be a multiple of their size.
template <typename T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T at[N];
};

template <int N, typename T> __device__ Pack<T, N> load(const T* from) {
    return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <int N, typename T> __device__ void store(T* to, const Pack<T, N>& values) {
    *reinterpret_cast<Pack<T, N>*>(to) = values;
}

// An element of an input that the kernel changes in place. Only outputs, which are new, are not `const`.
template <typename T> __device__ T& in_place(const T* address) { return *const_cast<T*>(address); }

// Combines `value` over Team lanes that lie Apart, in a fixed order. The whole warp must call it.
template <int Team, int Apart = 1, typename A, typename Combine>
__device__ A across_lanes(A value, Combine combine) {
    if constexpr (Team > 1) {
#pragma unroll
        for (int mask = Team / 2; mask > 0; mask /= 2)
            value = combine(value, __shfl_xor_sync(ALL_LANES, value, mask * Apart));
    }
    return value;
}

// Ways to reduce. Each is offered elements in order with their places, and can merge with another or
// with those of a team of lanes. Offering neutral() changes nothing.
template <typename A> struct Sum {
    A value = 0;
    __device__ static A neutral() { return 0; }
    __device__ void offer(A x, int) { value += x; }
    __device__ void merge(const Sum& other) { value += other.value; }
    template <int Team> __device__ void merge_team() {
        value = across_lanes<Team>(value, [](A a, A b) { return a + b; });
    }
};

// The first largest element wins, and a NaN beats any number. -inf never wins, so `place` must start as
// the first place.
template <typename A> struct Largest {
    static constexpr int NOWHERE = 0x7fffffff;
    A value = neutral();
    int place = NOWHERE;

    __device__ static A neutral() { return -tg::infinity(); }
    __device__ static bool beats(A x, A other) { return !(x <= other) & (other == other); }
    __device__ void offer(A x, int at) {
        const bool wins = beats(x, value);
        value = wins ? x : value;
        place = wins ? at : place;
    }
    __device__ void merge(const Largest& other) {
        if (beats(other.value, value) || (!beats(value, other.value) && other.place < place)) *this = other;
    }
    template <int Team> __device__ void merge_team() {
        if constexpr (Team > 1) {
            const A top = across_lanes<Team>(value, [](A a, A b) { return beats(b, a) ? b : a; });
            place = across_lanes<Team>(beats(top, value) ? NOWHERE : place,
                                       [](int a, int b) { return min(a, b); });
            value = top;
        }
    }
};
