// A recurrence over all its steps. A team of work-items owns row_block rows of one direction.
//
// Each phase multiplies a panel of every gate in register tiles, and then runs the cell on those columns. A team of
// several shares out the panels, so that each core's part of the matrix stays in its cache. A member claims its own
// share of a phase, and then any that is still free. It waits only for shares that are in hand, so the members may
// start in any order, or one after the other.
//
// Takes:
//   TILE_ROWS, TILE_VECTORS, MAX_ROWS: the sums in registers, and the largest row_block
//   TILE_W, CELL_W: W in the tiles, and in the cell
//   [PROGRESS]: zeros, which become each team's count of finished shares and each share's next phase
//   FETCH_FOR_CELL: prefetches what the cell streams through

#include "common/recurrence.cl"

#define PANEL (TILE_VECTORS * TILE_W)
#define K_BLOCK 128  // so much of a panel stays in the first cache, for all rows
#define LINE 16  // floats or ints
#define SUM(gate) ((const WIDE(unaligned_floats) *)sums[row - row_first][gate])[v]
#define EACH_VECTOR UNROLL for (int v = 0; v < TILE_VECTORS; v++)
#define EACH_ROW(ROWS) UNROLL for (int r = 0; r < ROWS; r++)
#define LOAD_LINE(v) WIDE(load_float_)(line + v * W, 1, W)

// The shorter side of the tile is held in registers beside the sums.
#define ONE_STEP(k, ROWS) { \
    if (ROWS < TILE_VECTORS) { \
        FLOATS factors[ROWS]; \
        EACH_ROW(ROWS) factors[r] = from[r][k]; \
        EACH_VECTOR { \
            const FLOATS weights = LOAD_LINE(v); \
            EACH_ROW(ROWS) tile[r][v] += factors[r] * weights; \
            EACH_ROW(ROWS) KEEP_IN_ORDER(tile[r][v]); \
        } \
    } else { \
        FLOATS weights[TILE_VECTORS]; \
        EACH_VECTOR weights[v] = LOAD_LINE(v); \
        EACH_ROW(ROWS) { \
            const float factor = from[r][k]; \
            EACH_VECTOR tile[r][v] += factor * weights[v]; \
            EACH_VECTOR KEEP_IN_ORDER(tile[r][v]); \
        } \
    } \
    line += PANEL; \
}
#define TILE(ROWS) if (ROWS <= TILE_ROWS && height == ROWS) { \
    FLOATS tile[ROWS][TILE_VECTORS]; \
    __global const float *from[ROWS], *line = block; \
    FREE_REGISTERS; \
    EACH_ROW(ROWS) { \
        from[r] = row_starts[top + r] + k_first; \
        EACH_VECTOR tile[r][v] = 0; \
    } \
    idx k = 0; \
    NO_UNROLL for (; k + 2 <= depth; k += 2) { \
        if (ROWS > 2) { PREFETCH(ahead); ahead += pace; } \
        OPAQUE(line); \
        ONE_STEP(k, ROWS) ONE_STEP(k + 1, ROWS) \
    } \
    if (k < depth) ONE_STEP(k, ROWS) \
    if (k_first) EACH_ROW(ROWS) EACH_VECTOR tile[r][v] += sums[top + r][gate][v]; \
    EACH_ROW(ROWS) EACH_VECTOR sums[top + r][gate][v] = tile[r][v]; \
}

#define COUNTER(n) (PROGRESS + ((ITEM - member) * 2 + (n)) * 2 * LINE)
#define READ(counter) __atomic_load_n(counter, __ATOMIC_ACQUIRE)
#ifdef __x86_64__
#define PAUSE __builtin_ia32_pause()
#define PATIENCE (1 << 14)
#else
#define PAUSE
#define PATIENCE (1 << 19)
#endif

KERNEL {
    BEGIN
    idx row_at = ITEM;
    PEEL(member, row_at, team);
    PEEL(direction, row_at, directions);
    const idx row_first = row_at * row_block, rows = LEAST(row_block, row_count - row_first);
    const idx panels = BLOCKS(col_count, PANEL), tiles = BLOCKS(rows, TILE_ROWS);
    const idx low = QUOTIENT(rows, tiles), taller = rows - low * tiles;
    const idx pace = LEAST(BLOCKS(2 * PANEL, tiles), LINE);
    FLOATS sums[MAX_ROWS][MAX_GATES][TILE_VECTORS];
    __global const float *row_starts[MAX_ROWS];

    NO_UNROLL for (idx phase = 0, waited = 0; phase < step_count * STAGES; phase++) {
        idx share = 0;
#ifdef PROGRESS
        if (team > 1) {
            // After a long wait the cores are in demand, so this member leaves the rest to the one that it waits for.
            for (share = -1, waited = 0; share < 0; waited++) {
                phase = QUOTIENT(READ(COUNTER(team)), team);
                if (phase >= step_count * STAGES || waited == PATIENCE) return;
                for (idx turn = 0, other = member; turn < team && share < 0; turn++, other = other + 1 < team ? other + 1 : 0)
                    if (READ(COUNTER(other)) == phase && __sync_bool_compare_and_swap(COUNTER(other), phase, phase + 1))
                        share = other;
                if (share < 0) PAUSE;
            }
        }
#endif
        START_PHASE
        NO_UNROLL for (idx row = row_first; row < row_first + rows; row++) row_starts[row - row_first] = FACTOR;
        const idx first = QUOTIENT(panels * share, team), end = QUOTIENT(panels * (share + 1), team);
        NO_UNROLL for (idx turn = first; turn < end; turn++) {
            // Every other step goes back through the panels, and so starts with those that are in cache.
            const idx panel = step & 1 ? first + end - 1 - turn : turn;
            idx fetched = 0;
            NO_UNROLL for (idx gate = 0; gate < GATES; gate++) {
                __global const float *start = MATRIX + ((direction * GATES + gate) * panels + panel) * k_count * PANEL;
                NO_UNROLL for (idx k_first = 0; k_first < k_count; k_first += K_BLOCK) {
                    const idx depth = LEAST(k_count - k_first, K_BLOCK);
                    __global const float *block = start + k_first * PANEL, *ahead = block + depth * PANEL;
                    if (k_first + depth == k_count)
                        ahead = start + (gate + 1 < GATES ? panels : (step & 1 ? -1 : 1) - gate * panels) * k_count * PANEL;
                    NO_UNROLL for (idx at = 0, top = 0, height; at < tiles; at++, top += height) {
                        height = low + (at < taller);
                        if (fetched < rows) {  // a row with each tile, so that memory delivers while we multiply
                            const idx row = row_first + fetched++;
                            UNROLL for (idx col = panel * PANEL, n = 0; n < PANEL; n += LINE, col += LINE) { FETCH_FOR_CELL }
                        }
                        TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6)
                    }
                }
            }
#undef W
#define W CELL_W
            NO_UNROLL for (idx row = row_first; row < row_first + rows; row++)
                NO_UNROLL for (idx v = 0, col = panel * PANEL; v < PANEL / W && col < col_count; v++, col += W) {
                    const int lanes = CELL_LANES;
                    CELL
                }
#undef W
#define W TILE_W
        }
#ifdef PROGRESS
        if (team > 1) __atomic_fetch_add(COUNTER(team), 1, __ATOMIC_ACQ_REL), phase--;
#endif
    }
    END
}
