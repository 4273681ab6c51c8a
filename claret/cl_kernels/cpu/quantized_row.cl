// blocks.cl for a single row. A work-item owns W columns.
//
// Takes:
//   A, WEIGHTS: pointers to the rounded row, and to the weights, their scales and their zeros
//   SUMS: the name of an instance of blocks_row.cl or ggml_row.cl
//   SPLIT_ROW, EPILOGUE: the work on each `root`

KERNEL {
    BEGIN
    const idx batch = 0, part = 0, row = 0, col = ITEM * W;
    const int lanes = LEAST(col_count - col, W);
    const FLOATS root = SUMS(A, WEIGHTS, col, lanes, k_count);
    SPLIT_ROW
    EPILOGUE
    END
}
