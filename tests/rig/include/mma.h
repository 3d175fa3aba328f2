// 16 x 16 x 16 warp matrix calls. Lane l holds the sums of row l / 2, in columns l % 2 * 8 onwards,
// and all of the operands that those need.
#pragma once
#include <type_traits>

#include "cuda_runtime.h"

namespace nvcuda { namespace wmma {

struct matrix_a { static constexpr int ROWS = 1, COLUMNS = 16; };
struct matrix_b { static constexpr int ROWS = 16, COLUMNS = 8; };
struct accumulator { static constexpr int ROWS = 1, COLUMNS = 8; };
struct row_major {};
struct col_major {};
enum layout_t { mem_row_major };

template <class Use, int M, int N, int K, class E, class Layout = void> struct fragment {
    static_assert(M == 16 && N == 16 && K == 16, "only this size is imitated");
    float held[Use::ROWS][Use::COLUMNS];
};
typedef fragment<accumulator, 16, 16, 16, float> Sums;

inline int own_row() { return threadIdx.x % 32 / 2; }
inline int own_column() { return threadIdx.x % 2 * 8; }

template <class E> void meet(const E* corner, unsigned pitch) {
    if (uintptr_t(corner) % 32 || pitch * sizeof(E) % 16) rig::fail("a matrix is misaligned");
    if (rig::exchange(uintptr_t(corner), 0) != uintptr_t(corner))
        rig::fail("the lanes of a warp name different matrices");
}

inline void fill_fragment(Sums& sums, float value) {
    for (float& sum : sums.held[0]) sum = value;
}

template <class Use, class E, class Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, E, Layout>& part, const E* corner, unsigned pitch) {
    meet(corner, pitch);
    const bool left = std::is_same<Use, matrix_a>::value, by_rows = std::is_same<Layout, row_major>::value;
    for (int i = 0; i < Use::ROWS; i++)
        for (int j = 0; j < Use::COLUMNS; j++) {
            const int row = left ? own_row() : i, column = left ? j : own_column() + j;
            part.held[i][j] = corner[by_rows ? row * pitch + column : column * pitch + row];
        }
}

template <class A, class B> void mma_sync(Sums& result, const A& a, const B& b, const Sums& before) {
    rig::exchange(0, 0);
    for (int j = 0; j < 8; j++) {
        float sum = before.held[0][j];
        for (int k = 0; k < 16; k++) sum += a.held[0][k] * b.held[k][j];
        result.held[0][j] = sum;
    }
}

inline void store_matrix_sync(float* corner, const Sums& sums, unsigned pitch, layout_t) {
    meet(corner, pitch);
    for (int j = 0; j < 8; j++) corner[own_row() * pitch + own_column() + j] = sums.held[0][j];
}

} }
