// How a template's body is entered: as a kernel, or with CHAINED as a function that cpu/chain.cl calls for each item.

#undef ENTRY
#undef ITEM
#undef AND_ITEM
#ifdef CHAINED
#define ENTRY(group_size) INLINE
#define ITEM item
#define AND_ITEM , const idx item
#else
#define ENTRY(group_size) __kernel __attribute__((reqd_work_group_size(group_size, 1, 1)))
#define ITEM get_global_id(0)
#define AND_ITEM
#endif
