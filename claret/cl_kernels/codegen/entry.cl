// How a template's body is entered, given its NAME, GROUP_SIZE, PARAMETERS and their names, ARGUMENTS.

#undef KERNEL
#undef ITEM
#undef GROUP
#undef FOR_ONE_ITEM
#undef LOCAL_MEMORY
#define SIGNATURE __kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) void NAME(PARAMETERS)
#if defined(SHARES_SCRATCH)  // only a kernel can declare local memory
#define FOR_ONE_ITEM void JOIN(NAME, _item)(PARAMETERS, const idx item, __local uint4 *scratch)
#define LOCAL_MEMORY(bytes)
#else
#define FOR_ONE_ITEM void JOIN(NAME, _item)(PARAMETERS, const idx item)
#define LOCAL_MEMORY(bytes) __local uint4 scratch[((bytes) + 15) / 16];
#endif

#if defined(AS_FUNCTION)  // a kernel that joins several launches calls it
#define KERNEL INLINE FOR_ONE_ITEM
#define GROUP item
#define ITEM item
#elif defined(CALLS_BODY)  // PoCL compiles three copies of a kernel, but only one of a function that it calls
#define KERNEL \
    NO_INLINE FOR_ONE_ITEM; \
    SIGNATURE { JOIN(NAME, _item)(ARGUMENTS, get_global_id(0)); } \
    NO_INLINE FOR_ONE_ITEM
#define ITEM item
#else
#define KERNEL SIGNATURE
#define GROUP ((idx)get_group_id(0) + (idx)get_global_offset(0) / GROUP_SIZE)  // a long launch comes in parts
#define ITEM get_global_id(0)
#endif
