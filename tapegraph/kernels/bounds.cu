// A thread owns one index. It notes a bad one in `fault` for the host to find: the code of the check,
// the index, and the length it was meant for. Any of several bad indices may be the one noted.
template <typename T>
__global__ void check_range(const T* indices, long long least, long long length, long long code,
                            long long* fault, long long size) {
    for (long long i : tg::each(size)) {
        const long long index = indices[i];
        if (index < least || index >= length) {
            fault[0] = code;
            fault[1] = index;
            fault[2] = length;
        }
    }
}
