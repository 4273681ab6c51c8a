// Shares a tile out among a work-group. The tile X has X_SIDE rows (for B: columns) and X_DEPTH steps of K. It moves in
// pieces of PIECE neighbours along whichever of those axes is contiguous in global memory, and such pieces make a line.
// A work-item takes its pieces from RUN(X) consecutive lines at once.

#define EACH(name, count) UNROLL for (int name = 0; name < (count); name++)
#define FOUR_OF(T, x) (T##4)((x)[0], (x)[1], (x)[2], (x)[3])
#define EIGHT_OF(T, x) (T##8)(FOUR_OF(T, x), FOUR_OF(T, (x) + 4))

#define PIECES(X) (X##_SIDE * X##_DEPTH / PIECE)
#define RUNS(X) (PIECES(X) / RUN(X))
#define SHARE(X) ((RUNS(X) + GROUP_SIZE - 1) / GROUP_SIZE * RUN(X))
#define RUNS_BEFORE(X) (n / RUN(X) * GROUP_SIZE)
#define EACH_PIECE(X) EACH(n, SHARE(X)) if (RUNS(X) % GROUP_SIZE == 0 || worker + RUNS_BEFORE(X) < RUNS(X))

// Where this work-item's piece n starts. In this form, the compiler sees what its pieces have in common.
#define PER_LINE(X) ((X##_ALONG_K ? X##_DEPTH : X##_SIDE) / PIECE)
#define IN_LINE(X) (int)((worker + RUNS_BEFORE(X) % PER_LINE(X)) % PER_LINE(X) * PIECE)
#define LINE(X) \
    (int)(((worker + RUNS_BEFORE(X) % PER_LINE(X)) / PER_LINE(X) + RUNS_BEFORE(X) / PER_LINE(X)) * RUN(X) + n % RUN(X))
#define STEP_OF(X) (X##_ALONG_K ? IN_LINE(X) : LINE(X))
#define ROW_OF(X) (X##_ALONG_K ? LINE(X) : IN_LINE(X))
