// What a kernel that is written as a plain function can take.
namespace tg {

// The element's position along one axis of the result.
using Index = int;

// A whole array. Reading outside it gives 0.
template <typename T, int Axes> struct Array {
    const T* data;
    int shape[Axes];

    template <typename... Indices> __device__ T operator()(Indices... indices) const {
        static_assert(sizeof...(Indices) == Axes, "give one index for each axis of the array");
        const long long at[] = {indices...};
        long long offset = 0;
        bool is_inside = true;
        for (int axis = 0; axis < Axes; ++axis) {
            is_inside &= 0 <= at[axis] && at[axis] < shape[axis];
            offset = offset * shape[axis] + at[axis];
        }
        return is_inside ? data[offset] : T(0);
    }
};

}  // namespace tg
