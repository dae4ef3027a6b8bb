#include "faults.cuh"

// A thread owns one index.
template <typename T>
__global__ void check_range(const T* indices, long long least, long long length, long long code,
                            long long* fault, long long size) {
    for (long long i : tg::each(size)) {
        const long long index = indices[i];
        if (index < least || index >= length) note(fault, code, index, length);
    }
}

// A thread owns one index, and copies it counted from the axis's start. One that is out of range becomes 0.
template <typename T>
__global__ void from_start(const T* __restrict__ indices, long long length, long long code,
                           long long* __restrict__ places, long long* fault, long long size) {
    for (long long i : tg::each(size)) {
        const T index = indices[i];
        const bool is_negative = index < 1 && index != 0;  // `index < 0` draws a warning where T is unsigned
        const unsigned long long place = is_negative ? index + length : index;
        if (place >= length) note(fault, code, index, length);
        places[i] = place < length ? place : 0;
    }
}

// A thread owns one label, and copies it. One that is ignored or out of range becomes -1.
template <typename T, typename Id>
__global__ void check_labels(const T* __restrict__ labels, long long count, bool ignores, T ignored,
                             long long code, Id* __restrict__ ids, long long* fault, long long size) {
    for (long long i : tg::each(size)) {
        const T label = labels[i];
        const bool is_ignored = ignores && label == ignored;
        const bool is_valid = static_cast<unsigned long long>(label) < count;
        if (!is_ignored && !is_valid) note(fault, code, label, count);
        ids[i] = is_valid && !is_ignored ? Id(label) : Id(-1);
    }
}
