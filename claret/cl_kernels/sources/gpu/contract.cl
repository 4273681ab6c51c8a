// result[batch, row, col] = the sum over k of a[batch, row, k] * b[batch, k, col], followed by EPILOGUE.
//
// The offset macros are those of cpu/contract.cl. A work-group of SIDE x SIDE work-items stages TILE_DEPTH steps of
// both operands in local memory, and each work-item sums ITEM_ROWS x ITEM_COLS results in registers. Neighbouring
// work-items load along whichever axis of an operand is contiguous, and store along the columns.

#define TILE_ROWS (SIDE * ITEM_ROWS)
#define TILE_COLS (SIDE * ITEM_COLS)
#define EACH_ROW UNROLL for (int r = 0; r < ITEM_ROWS; r++)
#define EACH_COL UNROLL for (int c = 0; c < ITEM_COLS; c++)

KERNEL {
    // The extra column keeps a transposing write off a single memory bank.
    __local float a_tile[TILE_DEPTH][TILE_ROWS + 1], b_tile[TILE_DEPTH][TILE_COLS + 1];
    BEGIN
    const int worker = get_local_id(0), across = worker % SIDE, down = worker / SIDE, lanes = 1;
    idx batch = get_group_id(0);
    PEEL(col_at, batch, BLOCKS(col_count, TILE_COLS));
    PEEL(row_at, batch, BLOCKS(row_count, TILE_ROWS));
    PEEL(part, batch, parts);
    SPLIT_BATCH
    const idx row_first = row_at * TILE_ROWS, col_first = col_at * TILE_COLS;
    const idx k_first = part * part_depth, k_end = LEAST(k_first + part_depth, depth);
    const idx a_base = A_BATCH(batch), b_base = B_BATCH(batch);

    float sums[ITEM_ROWS][ITEM_COLS];
    EACH_ROW EACH_COL sums[r][c] = 0;
    for (idx k0 = k_first; k0 < k_end; k0 += TILE_DEPTH) {
        for (int at = worker; at < TILE_DEPTH * TILE_ROWS; at += GROUP_SIZE) {
            const int k = A_TRANSPOSED ? at / TILE_ROWS : at % TILE_DEPTH;
            const int r = A_TRANSPOSED ? at % TILE_ROWS : at / TILE_DEPTH;
            const bool inside = k0 + k < k_end && row_first + r < row_count;
            a_tile[k][r] = inside ? A[a_base + A_ROW(row_first + r) + A_DEPTH(k0 + k)] : 0;
        }
        for (int at = worker; at < TILE_DEPTH * TILE_COLS; at += GROUP_SIZE) {
            const int k = B_TRANSPOSED ? at % TILE_DEPTH : at / TILE_COLS;
            const int c = B_TRANSPOSED ? at / TILE_DEPTH : at % TILE_COLS;
            const bool inside = k0 + k < k_end && col_first + c < col_count;
            b_tile[k][c] = inside ? B[b_base + B_DEPTH(k0 + k) + (col_first + c) * B_COL_STRIDE] : 0;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int k = 0; k < TILE_DEPTH; k++) {
            float factors[ITEM_COLS];
            EACH_COL factors[c] = b_tile[k][across + c * SIDE];
            EACH_ROW {
                const float factor = a_tile[k][down + r * SIDE];
                EACH_COL sums[r][c] += factor * factors[c];
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    EACH_ROW {
        const idx row = row_first + down + r * SIDE;
        SPLIT_ROW
        EACH_COL {
            const idx col = col_first + across + c * SIDE;
            const float anchor = sums[r][c];
            if (row < row_count && col < col_count) EPILOGUE
        }
    }
    END
}
