// Exact nearest neighbours in two passes. The first measures every pair in REAL, which is fast on
// any GPU. The second measures again, in double, the few that rounding leaves in contention.

typedef long long i64;

constexpr int TILE = 64;          // queries, and points, of a block
constexpr int DEPTH = 16;         // coordinates in shared memory at a time
constexpr int SIDE = 16;          // the threads of a block form a square
constexpr int EACH = TILE / SIDE; // queries, and points, of a thread
static_assert(SIDE * SIDE == THREADS, "the square must use every thread");

typedef REAL Tile[DEPTH][TILE + 1]; // the spare column spreads the stores over the banks

// What lies outside the matrix reads as zero, which adds nothing to a distance.
__device__ void load(Tile& tile, const REAL* matrix, i64 rows, i64 width, i64 top, i64 left) {
    for (int at = threadIdx.x; at < TILE * DEPTH; at += THREADS) {
        const i64 row = top + at / DEPTH, column = left + at % DEPTH;
        const bool inside = row < rows && column < width;
        tile[at % DEPTH][at / DEPTH] = inside ? matrix[row * width + column] : REAL(0);
    }
}

// Sums squared differences: |q|^2 - 2 q.p + |p|^2 would cancel to noise far from the origin.
extern "C" __global__ void measure(
    const REAL* queries, const REAL* points, i64 n_queries, i64 n_points, i64 width, REAL* rough
) {
    __shared__ Tile query_tile, point_tile;
    const i64 first_query = (i64)blockIdx.y * TILE, first_point = (i64)blockIdx.x * TILE;
    const int down = threadIdx.x / SIDE, across = threadIdx.x % SIDE;
    REAL sums[EACH][EACH] = {};

    for (i64 left = 0; left < width; left += DEPTH) {
        load(query_tile, queries, n_queries, width, first_query, left);
        load(point_tile, points, n_points, width, first_point, left);
        __syncthreads();
        for (int c = 0; c < DEPTH; c++)
            for (int i = 0; i < EACH; i++)
                for (int j = 0; j < EACH; j++) {
                    const REAL gap = query_tile[c][down + i * SIDE] - point_tile[c][across + j * SIDE];
                    sums[i][j] += gap * gap;
                }
        __syncthreads();
    }

    for (int i = 0; i < EACH; i++)
        for (int j = 0; j < EACH; j++) {
            const i64 query = first_query + down + i * SIDE, point = first_point + across + j * SIDE;
            if (query < n_queries && point < n_points) rough[query * n_points + point] = sums[i][j];
        }
}

struct Neighbour {
    double square;
    i64 index;
};

__device__ double infinity() { return __longlong_as_double(0x7ff0000000000000LL); }

__device__ Neighbour nobody() { return Neighbour{infinity(), 0x7fffffffffffffffLL}; }

__device__ bool before(Neighbour a, Neighbour b) {
    return a.square < b.square || (a.square == b.square && a.index < b.index);
}

// The index of the nearest of the block's offers.
__device__ i64 winner(Neighbour offer) {
    __shared__ Neighbour offers[THREADS];
    __syncthreads(); // every thread has read the previous winner
    offers[threadIdx.x] = offer;
    __syncthreads();
    for (unsigned half = THREADS / 2; half > 0; half /= 2) {
        if (threadIdx.x < half && before(offers[threadIdx.x + half], offers[threadIdx.x]))
            offers[threadIdx.x] = offers[threadIdx.x + half];
        __syncthreads();
    }
    return offers[0].index;
}

// A rough square that at least k points are within: the k-th least of the threads' own least.
__device__ REAL reach(const REAL* rough, i64 n_points, i64 k) {
    __shared__ REAL least[THREADS];
    __shared__ REAL found;
    if (k > THREADS) return (REAL)infinity();
    REAL mine = (REAL)infinity();
    for (i64 point = threadIdx.x; point < n_points; point += THREADS)
        if (rough[point] < mine) mine = rough[point];
    least[threadIdx.x] = mine;
    __syncthreads();
    int rank = 0;
    for (unsigned other = 0; other < THREADS; other++)
        rank += least[other] < mine || (least[other] == mine && other < threadIdx.x);
    if (rank == k - 1) found = mine;
    __syncthreads();
    return found;
}

// One thread's share of the points that are in contention for one query.
struct Share {
    const REAL *query, *points, *rough;
    i64 n_points, width;
    REAL limit;
    bool has_more;

    __device__ Neighbour next_after(Neighbour last) {
        Neighbour best = nobody();
        int count = 0;
        for (i64 point = threadIdx.x; has_more && point < n_points; point += THREADS) {
            if (rough[point] > limit) continue;
            Neighbour it{0, point};
            for (i64 c = 0; c < width; c++) {
                const double gap = (double)query[c] - (double)points[point * width + c];
                it.square += gap * gap;
            }
            if (!before(last, it)) continue;
            count++;
            if (before(it, best)) best = it;
        }
        has_more = count > 1;
        return best;
    }
};

// A block for each query. `stretch` and `margin` cover the rounding and underflow of `measure`.
extern "C" __global__ void choose(
    const REAL* queries, const REAL* points, const REAL* rough, i64 n_points, i64 width, i64 k,
    REAL stretch, REAL margin, i64* index, REAL* distance
) {
    const i64 query = blockIdx.x;
    rough += query * n_points;
    const REAL limit = reach(rough, n_points, k) * stretch + margin;
    Share share{queries + query * width, points, rough, n_points, width, limit, true};
    Neighbour mine = share.next_after(Neighbour{-1, -1});
    for (i64 place = query * k; place < (query + 1) * k; place++)
        if (winner(mine) == mine.index) {
            index[place] = mine.index;
            distance[place] = (REAL)sqrt(mine.square);
            mine = share.next_after(mine);
        }
}
