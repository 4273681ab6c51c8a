// Depthwise convolution. A work-item owns one run of results, and its neighbours the neighbouring channels.

#include "common/depthwise.cl"

#define FETCH_NEXT_LINE
#define EACH_LINE(name, count) NO_UNROLL for (int name = 0; name < count; name++)

KERNEL {
    BEGIN
    const idx item = ITEM;
    if (item >= items) return;
    const idx run = DIVIDED(item, vectors), line = DIVIDED(run, runs), image = DIVIDED(line, lines);
    const idx col = (item - run * vectors) * W, first = (run - line * runs) * RUN, y = line - image * lines;
    const idx left = first * STRIDE_X - pad_X;
    ONE_RUN_AT_AN_EDGE
    END
}
