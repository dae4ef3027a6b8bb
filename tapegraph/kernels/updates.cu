#include "common.cuh"

// An optimizer's step for many tensors in one launch. updates.py has the same rules, and what they mean.
constexpr int SGD = 0, ADAM = 1, RMSPROP = 2;
constexpr int MOST_TENSORS = 64, MOST_STATES = 3, SETTINGS = 8, BLOCK = 256, IN_FLIGHT = 4;

struct Tensors {
    struct {
        unsigned long long weight, gradient, state[MOST_STATES];  // addresses; 0 for a state that is not kept
        long long count;
    } each[MOST_TENSORS];
    long long first_block[MOST_TENSORS];  // past the last tensor, more than there are blocks
};

struct Settings {
    double values[SETTINGS];
};

// `s` is the settings, and `kept` says which of the states are.
template <int Rule, typename A> __device__ void apply(A& w, A g, A* state, const bool* kept, const A* s) {
    const A sign = s[0], decay = s[1], rate = s[2];
    g *= sign;
    if (decay != 0) g += decay * w;
    if constexpr (Rule == SGD) {
        const A momentum = s[3], gain = s[4], is_nesterov = s[5];
        if (kept[0]) {
            state[0] = momentum * state[0] + gain * g;
            g = is_nesterov ? g + momentum * state[0] : state[0];
        }
        w -= rate * g;
    } else if constexpr (Rule == ADAM) {
        const A mean_rate = s[3], square_rate = s[4], eps = s[5], shrink = s[6];
        state[0] += mean_rate * (g - state[0]);
        A square = state[1] = (1 - square_rate) * state[1] + square_rate * g * g;
        if (kept[2]) square = state[2] = state[2] > square ? state[2] : square;
        w = shrink * w - rate * (state[0] / (sqrt(square) + eps));
    } else {
        const A square_rate = s[3], eps = s[4], momentum = s[5];
        A square = state[0] = (1 - square_rate) * state[0] + square_rate * g * g;
        if (kept[1]) {
            state[1] += square_rate * (g - state[1]);
            square -= state[1] * state[1];
            if (square < 0) square = 0;
        }
        g /= sqrt(square) + eps;
        if (kept[2]) g = state[2] = momentum * state[2] + g;
        w -= rate * g;
    }
}

// A block owns BLOCK * IN_FLIGHT neighbouring elements of one tensor. In a captured step the settings are at
// `live`, and otherwise in `fixed`. Nothing is written to `none`, which only gives the dtype and the device.
template <typename T, int Rule>
__global__ void update(Tensors tensors, Settings fixed, OPTIONAL const double* live, T* none,
                       long long size) {
    using A = tg::Acc<T>;
    A settings[SETTINGS];
#pragma unroll
    for (int k = 0; k < SETTINGS; ++k) settings[k] = live ? live[k] : fixed.values[k];
    for (long long thread : tg::each(size)) {
        const long long block = thread / BLOCK;
        int which = 0;
        for (int step = MOST_TENSORS / 2; step > 0; step /= 2)
            if (tensors.first_block[which + step] <= block) which += step;
        const auto own = tensors.each[which];
        const long long first = (block - tensors.first_block[which]) * BLOCK * IN_FLIGHT + thread % BLOCK;
        const bool kept[MOST_STATES] = {own.state[0] != 0, own.state[1] != 0, own.state[2] != 0};

        A w[IN_FLIGHT], g[IN_FLIGHT], state[IN_FLIGHT][MOST_STATES];
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k) {
            const long long i = first + k * BLOCK;
            if (i >= own.count) continue;
            w[k] = reinterpret_cast<const T*>(own.weight)[i];
            g[k] = reinterpret_cast<const T*>(own.gradient)[i];
#pragma unroll
            for (int n = 0; n < MOST_STATES; ++n)
                state[k][n] = kept[n] ? reinterpret_cast<const A*>(own.state[n])[i] : 0;
        }
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k) {
            const long long i = first + k * BLOCK;
            if (i >= own.count) continue;
            apply<Rule>(w[k], g[k], state[k], kept, settings);
            reinterpret_cast<T*>(own.weight)[i] = w[k];
#pragma unroll
            for (int n = 0; n < MOST_STATES; ++n)
                if (kept[n]) reinterpret_cast<A*>(own.state[n])[i] = state[k][n];
        }
    }
}
