"""CUDA for the second half of every filter gradient: adding partial sums in a fixed order."""

SUMS = r"""
// `partial` is [share][row][columns + 1], with the bias last. A block owns 32 sums; each of its
// warps adds every eighth share in double precision, and the first warp adds those eight.
struct AddShares {
    static constexpr int THREADS = 256, RESIDENT = 4, WARPS = THREADS / WARP;
    const T* partial;
    I shares, size;
    Divider row_length;
    bool add;
    double *dw, *db;
    DEVICE void run(I block) const {
        const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
        const I i = block * WARP + lane;
        double sum = 0;
        if (i < size)
            for (I share = warp; share < shares; share += WARPS) sum += partial[share * size + i];
        shared<double>()[threadIdx.x] = sum;
        __syncthreads();  // all eight are in place
        if (warp || i >= size) return;
        for (int other = 1; other < WARPS; other++) sum += shared<double>()[other * WARP + lane];
        I row = i;
        const I column = row_length.take(row), columns = row_length.by - 1;
        double& result = column < columns ? dw[row * columns + column] : db[row];
        result = add ? result + sum : sum;
    }
};

void add_shares(const T* partial, I shares, I rows, I columns, bool add, double* dw, double* db) {
    const I size = rows * (columns + 1);
    launch(AddShares{partial, shares, size, columns + 1, add, dw, db}, ceil_div(size, WARP),
           AddShares::THREADS * sizeof(double));
}
"""
