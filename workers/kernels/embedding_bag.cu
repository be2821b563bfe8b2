// Pooled rows of a table, and their gradient. A thread makes one number of the result, so
// neighbouring threads read neighbouring addresses. With no atomics, every run gives the same bits.

typedef long long i64;

// Bag b holds ids[offsets[b]] up to ids[offsets[b + 1]].
extern "C" __global__ void pool(
    const REAL* table, const i64* ids, const i64* offsets, i64 n_bags, i64 width, bool mean,
    REAL* pooled
) {
    const i64 cell = (i64)blockIdx.x * THREADS + threadIdx.x;
    if (cell >= n_bags * width) return;
    const i64 column = cell % width, start = offsets[cell / width], stop = offsets[cell / width + 1];
    double sum = 0;
    for (i64 at = start; at < stop; at++) sum += table[ids[at] * width + column];
    pooled[cell] = (REAL)(mean && stop > start ? sum / (stop - start) : sum);
}

// Row r of the result was used by bags owners[edges[r]] up to owners[edges[r + 1]].
extern "C" __global__ void spread(
    const REAL* upstream, const i64* offsets, const i64* owners, const i64* edges, i64 n_rows,
    i64 width, bool mean, REAL* gradient
) {
    const i64 cell = (i64)blockIdx.x * THREADS + threadIdx.x;
    if (cell >= n_rows * width) return;
    const i64 column = cell % width, start = edges[cell / width], stop = edges[cell / width + 1];
    double sum = 0;
    for (i64 at = start; at < stop; at++) {
        const i64 bag = owners[at];
        const double share = upstream[bag * width + column];
        sum += mean ? share / (offsets[bag + 1] - offsets[bag]) : share;
    }
    gradient[cell] = (REAL)sum;
}
