// Runs up to SLOTS independent launches of one kernel as one. `starts` has each launch's first group.
//
// Takes:
//   SLOTS, BODY: a power of two, and the kernel as a function
//   FIRST_ARGUMENTS, OTHER_ARGUMENTS: declare the pointers of slot 0, and set those of each other slot in a case

__kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1)))
void NAME(__global const int *restrict starts, PARAMETERS) {
    const int group = get_group_id(0);
    int slot = 0;
    UNROLL for (int span = SLOTS / 2; span > 0; span /= 2) slot += group >= starts[slot + span] ? span : 0;
    FIRST_ARGUMENTS
    switch (slot) { OTHER_ARGUMENTS }
    BODY(ARGUMENTS, group - starts[slot]);
}
