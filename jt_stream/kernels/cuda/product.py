"""CUDA for one block's tile of a matrix product, on which the dense kernels are built.

float32 stays float32: TF32 would put errors of 1e-3 into the gradients.
"""

PRODUCT = r"""
// A block of four warps owns ROWS x COLUMNS of the product, and goes through its depth in steps.
constexpr int PRODUCT_THREADS = 128, ROWS = 64, COLUMNS = 128;
constexpr int SLAB_ROWS = ROWS / 2, SLAB_PITCH = COLUMNS + 4;

// One step in shared memory: a[DEPTH][ROWS] and then b[DEPTH][COLUMNS], padded against conflicts.
// Thread t fetches a's element (t % DEPTH, t / DEPTH + i * APART), for each i < DEPTH / 2.
template <class E> struct Step {
    static constexpr int DEPTH = 64 / sizeof(E), APART = PRODUCT_THREADS / DEPTH;
    static constexpr int A_PITCH = ROWS + 16 / sizeof(E), B_PITCH = COLUMNS + 16 / sizeof(E);
    static constexpr int B_START = DEPTH * A_PITCH;
    E a[DEPTH / 2], b[DEPTH];  // a thread's part, on its way there
    static DEVICE int own_depth() { return threadIdx.x % DEPTH; }
    static DEVICE int own_row(int i) { return threadIdx.x / DEPTH + i * APART; }
};
// Results leave through the same memory, half of the rows at a time.
constexpr int PRODUCT_BYTES = SLAB_ROWS * SLAB_PITCH * sizeof(T);
static_assert(PRODUCT_BYTES >= 64 * (ROWS + COLUMNS + 16), "a step must fit in a slab");

// A thread owns 8 x 8 sums, in four squares that lie half a tile apart.
template <class E> struct Scalars {
    T sums[8][8] = {};
    DEVICE void multiply() {
        typedef Step<E> L;
        constexpr int WIDE = sizeof(E) == 8 ? 2 : 4;
        const E* a = shared<E>() + threadIdx.x / 16 * 4;
        const E* b = shared<E>() + L::B_START + threadIdx.x % 16 * 4;
        UNROLL for (int k = 0; k < L::DEPTH; k++) {
            T left[8], right[8];
            UNROLL for (int i = 0; i < 8; i += WIDE) {
                const auto p =
                    *(const Pack<E, WIDE>*)(a + k * L::A_PITCH + i / 4 * (ROWS / 2) + i % 4);
                const auto q =
                    *(const Pack<E, WIDE>*)(b + k * L::B_PITCH + i / 4 * (COLUMNS / 2) + i % 4);
                UNROLL for (int e = 0; e < WIDE; e++)
                    left[i + e] = T(p.at[e]), right[i + e] = T(q.at[e]);
            }
            UNROLL for (int i = 0; i < 8; i++)
                UNROLL for (int j = 0; j < 8; j++) sums[i][j] += left[i] * right[j];
        }
    }
    DEVICE void to_slab(int half) const {
        T* corner = shared<T>() + threadIdx.x / 16 * 4 * SLAB_PITCH + threadIdx.x % 16 * 4;
        UNROLL for (int i = 0; i < 4; i++)
            UNROLL for (int j = 0; j < 8; j++)
                corner[i * SLAB_PITCH + j / 4 * (COLUMNS / 2) + j % 4] = sums[half * 4 + i][j];
    }
};

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
template <class E> using Core = Scalars<E>;
#else
// For half types. A warp owns all rows of 32 columns, as 4 x 2 fragments.
template <class E> struct Tensors {
    template <class Use, class Element, class Layout = void>
    using Fragment = nvcuda::wmma::fragment<Use, 16, 16, 16, Element, Layout>;
    Fragment<nvcuda::wmma::accumulator, float> sums[4][2];
    DEVICE Tensors() {
        UNROLL for (int i = 0; i < 8; i++) nvcuda::wmma::fill_fragment(sums[i / 2][i % 2], 0.f);
    }
    DEVICE void multiply() {
        using namespace nvcuda::wmma;
        typedef Step<E> L;
        const E *a = shared<E>(), *b = a + L::B_START + threadIdx.x / WARP * 32;
        UNROLL for (int k = 0; k < L::DEPTH; k += 16) {
            Fragment<matrix_b, E, row_major> right[2];
            UNROLL for (int j = 0; j < 2; j++)
                load_matrix_sync(right[j], b + k * L::B_PITCH + j * 16, L::B_PITCH);
            UNROLL for (int i = 0; i < 4; i++) {
                Fragment<matrix_a, E, col_major> left;
                load_matrix_sync(left, a + k * L::A_PITCH + i * 16, L::A_PITCH);
                UNROLL for (int j = 0; j < 2; j++) mma_sync(sums[i][j], left, right[j], sums[i][j]);
            }
        }
    }
    DEVICE void to_slab(int half) const {
        using namespace nvcuda::wmma;
        float* corner = shared<float>() + threadIdx.x / WARP * 32;
        UNROLL for (int i = 0; i < 2; i++)
            UNROLL for (int j = 0; j < 2; j++)
                store_matrix_sync(corner + i * 16 * SLAB_PITCH + j * 16, sums[half * 2 + i][j],
                                  SLAB_PITCH, mem_row_major);
    }
};
template <class E> using Core =
    typename std::conditional<sizeof(E) == 2, Tensors<E>, Scalars<E> >::type;
#endif

// `fetch(first, step)` reads a thread's part of the step at depth `first`, with zeros outside the
// operands; `place(i)` is where its b[i] goes, and `stored(step)` follows. The next step is fetched
// while this one multiplies. Thread t is then handed column t's sums, through `put(row, sum)`.
template <class E, class Fetch, class Place, class Stored, class Put>
DEVICE void product(I first, I end, Fetch fetch, Place place, Stored stored, Put put) {
    typedef Step<E> L;
    Core<E> core;
    L step;
    if (first < end) fetch(first, step);
    while (first < end) {
        UNROLL for (int i = 0; i < L::DEPTH / 2; i++)
            shared<E>()[L::own_depth() * L::A_PITCH + L::own_row(i)] = step.a[i];
        UNROLL for (int i = 0; i < L::DEPTH; i++) shared<E>()[L::B_START + place(i)] = step.b[i];
        stored(step);
        __syncthreads();  // the step is whole before anyone multiplies
        first += L::DEPTH;
        if (first < end) fetch(first, step);
        core.multiply();
        __syncthreads();  // and used by all before it is overwritten
    }
    UNROLL for (int half = 0; half < 2; half++) {
        if (half) __syncthreads();  // the first slab has been read
        core.to_slab(half);
        __syncthreads();  // the slab is whole
        for (int row = 0; row < SLAB_ROWS; row++)
            put(half * SLAB_ROWS + row, shared<T>()[row * SLAB_PITCH + threadIdx.x]);
    }
}
"""
