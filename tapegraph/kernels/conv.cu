#include "window.cuh"

// Images are (batch, channels, *input) and columns are (channels, taps, batch, *output), so that one
// matrix product convolves the whole batch.

// A thread owns one window of one channel and writes all its taps; neighbours write neighbours.
template <typename T, typename Index>
__global__ void unfold(const T* __restrict__ images, Window w, Index batch, Index channels,
                       T* __restrict__ columns, Index size) {
    const Index row = batch * Index(w.outputs());
    for (Index i : tg::each(size)) {
        const Point<Index> o(i, w.output);
        const Index channel = o.plane / batch, image = o.plane % batch;
        const T* plane = images + (image * channels + channel) * Index(w.inputs());
        T* column = columns + channel * w.taps() * row + (i - channel * row);
        int written = 0;
        for_taps(w, o, [&](int tap, Index offset) {
            while (written < tap) column[written++ * row] = T(0);
            column[written++ * row] = plane[offset];
        });
        while (written < w.taps()) column[written++ * row] = T(0);
    }
}

// The adjoint of unfold. A thread owns one image element and sums the column entries that read it.
template <typename T, typename Index>
__global__ void fold(const T* __restrict__ columns, Window w, Index batch, Index channels,
                     T* __restrict__ images, Index size) {
    const Index row = batch * Index(w.outputs());
    for (Index i : tg::each(size)) {
        const Point<Index> element(i, w.input);
        const Index image = element.plane / channels, channel = element.plane % channels;
        const T* block = columns + channel * w.taps() * row + image * Index(w.outputs());
        tg::Acc<T> sum = 0;
        for_windows(w, element, [&](int tap, Index offset) { sum += block[tap * row + offset]; });
        images[i] = sum;
    }
}
