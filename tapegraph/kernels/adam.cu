// One step of Adam, in place. A thread owns one weight. `largest` is used only with `amsgrad`.
template <typename T, typename Index>
__global__ void adam(const T* __restrict__ gradient, T mean_rate, T square_rate, T step_size, T correction,
                     T eps, bool amsgrad, T* weight, T* mean, T* square, T* largest, Index size) {
    for (Index i : tg::each(size)) {
        const T g = gradient[i];
        const T m = mean[i] += mean_rate * (g - mean[i]);
        T s = square[i] = (1 - square_rate) * square[i] + square_rate * g * g;
        if (amsgrad) s = largest[i] = largest[i] > s ? largest[i] : s;
        weight[i] -= step_size * m / (sqrt(s) / correction + eps);
    }
}
