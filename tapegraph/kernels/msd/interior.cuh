// Those of a plane's first `pixels` that lie at least `margin` from both ends of their image, in row-major
// order. With no `pixels` it is empty. See `Aliases` in planes.py.
struct Interior {
    Divider image;
    long long pixels, margin;

    template <typename Index> __device__ bool holds(Index pixel) const {
        const bool is_real = pixel < Index(pixels);
        const Index place = image.take_from(pixel);
        return is_real & (place >= Index(margin)) & (place < Index(image.length - margin));
    }
};
