// Runs a list of launches as one, so that the cores do not go to sleep between them. Each work-item is a worker.
//
// plan[0] counts the steps, and plan[1 + step] is where a step's record starts: its kind, its number of items, and its
// arguments. A worker does its own share of a step's items, helps with the others' shares, and then waits for the items
// that are in hand. It never waits for an item that nobody has taken, so any number of workers, run in any order, ends.
//
// Takes:
//   BUFFERS, CASES: the names of the PARAMETERS, and for each kind of step a case that runs its items

#define LINE 32  // ints; each counter has cache lines of its own
#define COUNTER(step, n) (progress + (1 + (step) * (workers + 1) + (n)) * LINE)
#define ARGUMENT(n) buffers[record[2 + n]]
#define ADD(counter, amount) __atomic_fetch_add(counter, amount, __ATOMIC_ACQ_REL)
#define READ(counter) __atomic_load_n(counter, __ATOMIC_ACQUIRE)
#ifdef __x86_64__
#define PAUSE __builtin_ia32_pause()
#define PATIENCE (1 << 16)  // a millisecond or two
#else
#define PAUSE
#define PATIENCE (1 << 21)
#endif

// PoCL compiles three copies of a kernel, but only one of a function that it calls.
NO_INLINE void JOIN(NAME, _work)(const int only, __global const int *plan, __global int *progress,
                                 __global void *const *buffers, const int workers, const int worker) {
    const int step_first = only < 0 ? 0 : only, step_end = only < 0 ? plan[0] : only + 1;

    NO_UNROLL for (int step = step_first, waited = 0; step < step_end && waited < PATIENCE; step++) {
        __global const int *record = plan + plan[1 + step];
        const idx items = record[1];
        NO_UNROLL for (int turn = 0; turn < workers && READ(COUNTER(step, workers)) < items; turn++) {
            const int owner = (worker + turn) % workers;
            const idx base = items * owner / workers, share = items * (owner + 1) / workers - base;
            for (idx left; (left = share - READ(COUNTER(step, owner))) > 0;) {
                const idx count = (left + 3) / 4, first = base + ADD(COUNTER(step, owner), (int)count);
                const idx end = LEAST(first + count, base + share);
                if (first >= end) break;
                switch (record[0]) { CASES }
                ADD(COUNTER(step, workers), (int)(end - first));
            }
        }
        // After a long wait the cores are in demand, so this worker leaves the rest to the one that it waits for.
        for (waited = 0; step + 1 < step_end && READ(COUNTER(step, workers)) < items && ++waited < PATIENCE;) PAUSE;
    }

    if (ADD(progress, 1) == workers - 1) {
        for (__global int *counter = COUNTER(step_first, 0); counter < COUNTER(step_end, 0); counter += LINE) *counter = 0;
        *progress = 0;
    }
}

// LLVM would spend long on so many stores, and PoCL would compile them three times.
static __attribute__((noinline, optnone))
void JOIN(NAME, _start)(const int only, __global const int *plan, __global int *progress, const int workers, const int worker, PARAMETERS) {
    __global void *const buffers[] = {BUFFERS};
    JOIN(NAME, _work)(only, plan, progress, buffers, workers, worker);
}

// `only` is a step to run alone, for a profile, or -1.
__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void NAME(const int only, const int start, __global const int *plans, __global int *progress, PARAMETERS) {
    JOIN(NAME, _start)(only, plans + start, progress, get_global_size(0), get_global_id(0), BUFFERS);
}
