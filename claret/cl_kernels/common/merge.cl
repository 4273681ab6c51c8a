// One round of a stable merge sort of positions. Along each row, sorted runs of `run` positions merge in pairs.
// Each element finds its place by a binary search of the other run, so work-items need no barriers.
//
// Takes:
//   VALUE, SPLIT_ROW, KEY: the keys' type, and the key at a (place) of the row
//   POSITION, STORE: load a (place) of the last round's order, and store (place, value) in this one's

// NaN is the largest value.
#define BELOW(a, b) ((a) < (b) || ((b) != (b) && (a) == (a)))
#define BEFORE(a, b) (descending ? BELOW(b, a) : BELOW(a, b))

KERNEL {
    BEGIN
    idx row = ITEM;
    if (row >= items) return;
    PEEL(col_at, row, BLOCKS(length, col_block));
    SPLIT_ROW
    for (idx at = col_at * col_block; at < LEAST((col_at + 1) * col_block, length); at++) {
        const int position = POSITION(at);
        const VALUE mine = KEY(position);
        const idx own = at & ~(run - 1), other = own ^ run, first = LEAST(other, length);
        idx low = first, high = first + LEAST(run, length - first);
        while (low < high) {
            const idx middle = low + (high - low) / 2;
            const VALUE theirs = KEY(POSITION(middle));
            if (other < own ? !BEFORE(mine, theirs) : BEFORE(theirs, mine)) low = middle + 1;
            else high = middle;
        }
        STORE(LEAST(own, other) + (at - own) + (low - first), position)
    }
}
