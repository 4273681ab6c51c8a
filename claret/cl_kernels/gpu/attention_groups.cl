// How every attention kernel shares out its work. A work-group owns SIDE queries of one head, or with OWNS_KEYS as many
// keys, and meets the other kind in rounds of ROUND.
//
// Takes:
//   Q_data, K_data, V_data: pointers to the queries, keys and values
//   HEAD_SIZE, VALUE_SIZE, SHARING: the features of a key and of a value, and the query heads for each head of keys
//   SCALE, FIRST, END_KEY: the scores' factor, and the visible keys of the query at (batch, place)
//   HAS_BIAS, [BIAS_data], [BIAS_KEY]: whether there is a bias, its pointer, and its stride along the keys
//   BIAS_MASKS: whether a bias of -inf replaces its score
//   OWNS_KEYS: as above

#define ROW(X, head, row) (X##_data + X##_start + batch * X##_batch + (head) * X##_head + (row) * X##_row)
#define SYNC barrier(CLK_LOCAL_MEM_FENCE);
#define HIGHER(a, b) ((b) > (a) ? (b) : (a))

#define OWN_COUNT (OWNS_KEYS ? key_count : query_count)
#define OTHER_COUNT (OWNS_KEYS ? query_count : key_count)
#define OWN_HEAD (OWNS_KEYS ? head / SHARING : head)
#define OTHER_HEAD (OWNS_KEYS ? head : head / SHARING)

// Finds the group's rows, and the span of the others that any of them meets. The longest causal spans come first.
// `reach` is local memory, with an int2 for each work-item.
#define START_GROUP \
    idx batch = GROUP; \
    PEEL(turn, batch, BLOCKS(OWN_COUNT, SIDE)); \
    PEEL(head, batch, shared_heads * SHARING); \
    const idx top = (OWNS_KEYS ? turn : BLOCKS(OWN_COUNT, SIDE) - 1 - turn) * SIDE; \
    int2 span = (int2)(OTHER_COUNT, 0); \
    NO_UNROLL for (idx place = (OWNS_KEYS ? 0 : top) + worker; place < (OWNS_KEYS ? query_count : LEAST(top + SIDE, query_count)); place += GROUP_SIZE) { \
        const idx first = max((idx)FIRST, OWNS_KEYS ? top : 0), end = min((idx)END_KEY, OWNS_KEYS ? min(top + SIDE, key_count) : key_count); \
        if (first < end) span = (int2)(min(span.x, OWNS_KEYS ? place : first), max(span.y, OWNS_KEYS ? place + 1 : end)); \
    } \
    reach[worker] = span; \
    SYNC \
    span = reach[0]; \
    NO_UNROLL for (int at = 1; at < GROUP_SIZE; at++) span = (int2)(min(span.x, reach[at].x), max(span.y, reach[at].y));

#define EACH_ROUND NO_UNROLL for (idx other0 = span.x; other0 < span.y; other0 += ROUND)

#if HAS_BIAS
#define BIAS_HERE ROW(BIAS, head, place)[key * BIAS_KEY]
#else
#define BIAS_HERE 0
#endif
