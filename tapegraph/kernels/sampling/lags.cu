// Sums x[i + lags[k]] * y[i] for i below `length`. A thread owns one of the `parts` of one lag's sum.
// Its terms lie `parts` apart, so that neighbouring threads read neighbouring elements.
template <typename T, typename Index>
__global__ void lagged_products(const T* __restrict__ x, const T* __restrict__ y,
                                const long long* __restrict__ lags, Index length, Index parts,
                                T* __restrict__ sums, Index size) {
    for (Index i : tg::each(size)) {
        const T* lagged = x + lags[i / parts];
        T sum = 0;
        for (Index at = i % parts; at < length; at += parts) sum += lagged[at] * y[at];
        sums[i] = sum;
    }
}
