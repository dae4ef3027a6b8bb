#include "../../backend/common.cuh"

// Moves images (N, channels, pixels) to planes of `pitch` elements, or back. A thread owns one element, and
// makes (value + bias) * scale + shift of it, each for its channel.
template <typename T, bool ToPlanes, typename Index>
__global__ void rescale(const T* __restrict__ from, OPTIONAL const T* __restrict__ bias,
                        const T* __restrict__ scale, OPTIONAL const T* __restrict__ shift, Index channels,
                        Index pixels, Index pitch, T* __restrict__ to, Index size) {
    for (Index i : tg::each(size)) {
        const Index channel = i / pixels % channels, image = i / pixels / channels;
        const Index in_planes = channel * pitch + image * pixels + i % pixels;
        const T value = from[ToPlanes ? i : in_planes] + (bias ? bias[channel] : 0);
        to[ToPlanes ? in_planes : i] = value * scale[channel] + (shift ? shift[channel] : 0);
    }
}
