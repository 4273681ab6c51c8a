// Brings the tiles of a GEMM's operands from global memory into registers. X is A or B.
//
// A tile has TILE_K steps of K. X_BATCH, X_ROW and X_K give offsets. With X_VECTORS, a piece is one load.
// An element is a convolution's padding, and so zero, where X_ROW_MASK and X_K_MASK have a bit in common.
//
// Takes:
//   TILE_K, PIECE, A_ALONG_K, B_ALONG_K, A_VECTORS, B_VECTORS: the tiles' K, and how their pieces lie
//   A_BATCH, A_ROW, A_K, B_BATCH, B_ROW, B_K, A_K_IN_TABLE, B_K_IN_TABLE: offsets, and whether X_K reads a table
//   A_ROW_MASK, A_K_MASK, B_ROW_MASK, B_K_MASK: the padding
//   A_ONE, A_VECTOR, B_ONE, B_VECTOR: load an element and a piece (at) an offset
//   A_HELD, A_FROM_FLOATS, B_HELD, B_FROM_FLOATS: a piece's type, and a piece from an array (x)
//   ROOT_TYPE, SPLIT_BATCH, SPLIT_ROW, EPILOGUE: the work on each `root`

#include "gpu/pieces.cl"

#define A_DEPTH TILE_K
#define B_DEPTH TILE_K

// Rows past the last one read row 0. Their results are never stored, so the main loop need not test for them.
#define PREPARE(X) \
    X##_HELD X##_held[SHARE(X)]; \
    idx X##_offsets[SHARE(X)][PIECE], X##_masks[SHARE(X)][PIECE]; \
    EACH_PIECE(X) EACH(i, PIECE) { \
        const idx wanted = X##_first + ROW_OF(X) + (X##_ALONG_K ? 0 : i), at = wanted < X##_count ? wanted : 0; \
        X##_offsets[n][i] = X##_BATCH(batch) + X##_ROW(at); \
        X##_masks[n][i] = X##_ROW_MASK(at); \
    }

#define LOAD_IF_THERE(X, i, into, LOAD, IS_WHOLE) { \
        const idx k = k0 + STEP_OF(X) + (X##_ALONG_K ? i : 0); \
        const idx listed = X##_K_IN_TABLE && !IS_WHOLE ? LEAST(k, k_count - 1) : k; \
        const idx at = X##_offsets[n][i] + X##_K(listed), is_padding = X##_masks[n][i] & X##_K_MASK(listed); \
        into = 0; \
        if ((IS_WHOLE || k < k_end) && !is_padding) into = LOAD(at); \
    }
// The tile from the step k0 on. With IS_WHOLE, it ends before k_end.
#define FETCH(X, IS_WHOLE) \
    EACH_PIECE(X) { \
        if (X##_VECTORS) { \
            LOAD_IF_THERE(X, 0, X##_held[n], X##_VECTOR, IS_WHOLE) \
        } else { \
            float each[PIECE]; \
            EACH(i, PIECE) LOAD_IF_THERE(X, i, each[i], X##_ONE, IS_WHOLE) \
            X##_held[n] = X##_FROM_FLOATS(each); \
        } \
    }

#define PLACE_TILE \
    const uint worker = (uint)get_local_id(0) % GROUP_SIZE; \
    idx batch = GROUP; \
    PEEL(col_at, batch, BLOCKS(col_count, B_SIDE)); \
    PEEL(row_at, batch, BLOCKS(row_count, A_SIDE)); \
    PEEL(part, batch, split_k); \
    const idx A_first = row_at * A_SIDE, A_count = row_count, B_first = col_at * B_SIDE, B_count = col_count; \
    const idx k_first = part * part_k, k_end = LEAST(k_first + part_k, k_count); \
    PREPARE(A) \
    PREPARE(B)

// Runs the epilogue on four neighbouring sums.
#define FINISH(SUMS) \
    if (row < row_count && col < col_count) { \
        const int lanes = LEAST(col_count - col, 4); \
        const ROOT_TYPE root = SUMS; \
        SPLIT_BATCH \
        SPLIT_ROW \
        EPILOGUE \
    }
