// Several launches as one. Each is a function of its work-group's number, and `table` has where its groups end.
// Independent launches get work-groups of their own. One work-group runs a chain of small ones that depend on each
// other, with barriers between them.
//
// Takes:
//   SCRATCH_BYTES: the most local memory that one of them needs
//   CHAINS: `if (group < table[n]) { ... } else` for each chain

KERNEL {
    LOCAL_MEMORY(SCRATCH_BYTES)
    const idx group = GROUP;
    CHAINS {}
}
