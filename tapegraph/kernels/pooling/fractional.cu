#include "../../backend/common.cuh"

// One axis of fractional pooling. The fields match `_PLAN` in fractional.py, which gives the formulas.
struct Axis {
    double ratio;
    int input, output, width, is_by_alpha, table_at, first_window;  // width 0 means disjoint
};

struct Plan {
    Axis axes[3];
    Divider windows;  // of all the axes together
    int count, table_width;
    long long has_lasts;
};

__device__ int start_of(const Axis& axis, int o, double u) {
    if (o == axis.output) return axis.input;
    if (axis.width && o == axis.output - 1) return axis.input - axis.width;
    if (axis.is_by_alpha) return o ? int(ceil(axis.ratio * (o - 1 + u))) : 0;
    return int(floor((o + u) * axis.ratio) - floor(u * axis.ratio));
}

// A thread owns one window along one axis of one plane, and the elements up to the next window's start.
template <typename U, typename Index>
__global__ void tabulate(const U* __restrict__ u, Plan plan, int* __restrict__ table, Index size) {
    constexpr double LEAST = 0x1p-53, MOST = 1 - 0x1p-24;
    for (Index i : tg::each(size)) {
        Index plane = i;
        const int window = plan.windows.take_from(plane);
        const int which = (window >= plan.axes[1].first_window) + (window >= plan.axes[2].first_window);
        const Axis axis = which == 0 ? plan.axes[0] : which == 1 ? plan.axes[1] : plan.axes[2];
        const double offset = fmin(fmax(double(u[plane * plan.count + which]), LEAST), MOST);
        const int o = window - axis.first_window;
        int* const row = table + plane * plan.table_width + axis.table_at;
        const int start = row[o] = start_of(axis, o, offset);
        if (axis.width && !plan.has_lasts) continue;
        const int next = start_of(axis, o + 1, offset);
        if (!axis.width) row[axis.output + o] = next;
        int* const lasts = row + (axis.width ? 1 : 2) * axis.output;
#pragma unroll 1
        for (int element = o ? start : 0; element < next && plan.has_lasts; ++element) lasts[element] = o;
    }
}
