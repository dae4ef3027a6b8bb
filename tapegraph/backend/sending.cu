#include "common.cuh"

constexpr int MAX_WORDS = 256;
struct Words {
    unsigned long long at[MAX_WORDS];
};

// Stores numbers from the host, which travel as the launch's own parameters.
template <typename T> __global__ void store_words(Words words, T* to, int size) {
    for (int i : tg::each(size)) to[i] = words.at[i];
}
