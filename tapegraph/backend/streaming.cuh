// Copies into shared memory that go on while a thread works, on the cards that have them. It needs
// common.cuh.

constexpr int SHARED_BYTES = 48 * 1024;

// Starts to copy N elements into shared memory, or zeros if they are not real.
template <int N, typename T> __device__ void fetch(T* to, const T* from, bool is_real = true) {
#if __CUDA_ARCH__ >= 800
    constexpr int BYTES = N * sizeof(T);
    const unsigned address = __cvta_generic_to_shared(to), real = is_real ? BYTES : 0;
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                     "r"(real));
    else if constexpr (BYTES >= 4)
        asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(from), "r"(real),
                     "n"(BYTES));
    else
#endif
        store<N>(to, is_real ? load<N>(from) : Pack<T, N>{});
}

// Makes a batch of the thread's fetches since the last one.
__device__ inline void end_batch() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;");
#endif
}

// Waits until at most so many of the thread's latest batches are under way.
template <int Pending> __device__ void await_batches() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

// Calls `use` on each of `steps` stages in turn, while `fill` fetches the next ones.
template <int Stages, typename Stage, typename Fill, typename Use>
__device__ void stream(Stage (&ring)[Stages], unsigned steps, Fill fill, Use use) {
    const auto start = [&](unsigned step) {
        if (step < steps) fill(ring[step % Stages]);
        end_batch();
    };
    __syncthreads();  // the block's last job may still be using the ring
#pragma unroll
    for (int step = 0; step < Stages - 1; ++step) start(step);
#pragma unroll 1
    for (unsigned step = 0; step < steps; ++step) {
        await_batches<Stages - 2>();
        __syncthreads();
        start(step + Stages - 1);
        use(ring[step % Stages]);
    }
}
