// A tile so large that no other shares its multiprocessor, and shared memory holds a single step of it. A step
// is two fragments deep. Once a subgroup holds both halves in registers, the next step is staged while it
// multiplies them, so it has work in hand at both barriers.
#define HALF_STEP(name) Fragment_a name##_a[M_FRAGMENTS]; Fragment_b name##_b[N_FRAGMENTS]

#define LOAD_HALF(name, k) \
    UNROLLED for (u32 j = 0u; j < N_FRAGMENTS; ++j) name##_b[j] = fragment_b(0u, OWN_COLUMN + j * FRAGMENT_N, k); \
    UNROLLED for (u32 i = 0u; i < M_FRAGMENTS; ++i) name##_a[i] = fragment_a(0u, OWN_ROW + i * FRAGMENT_M, k)

#define MULTIPLY_ROWS(name, first, end) \
    UNROLLED for (u32 i = first; i < end; ++i) \
        UNROLLED for (u32 j = 0u; j < N_FRAGMENTS; ++j) \
            sums[i * N_FRAGMENTS + j] = multiply_fragments(name##_a[i], name##_b[j], sums[i * N_FRAGMENTS + j])

FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    Corner corner = corner_of(ROW, group);
    Sums sums[M_FRAGMENTS * N_FRAGMENTS];
    UNROLLED for (u32 k = 0u; k < M_FRAGMENTS * N_FRAGMENTS; ++k) sums[k] = no_sums();
    HALF_STEP(early);
    HALF_STEP(late);
    Fetched_a a, next_a;
    Fetched_b b, next_b;
    fetch_a(ROW, corner.batch, corner.m, 0, true, a);
    fetch_b(ROW, corner.batch, corner.n, 0, true, b);
    fetch_a(ROW, corner.batch, corner.m, 1, true, next_a);
    fetch_b(ROW, corner.batch, corner.n, 1, true, next_b);
    share_a(ROW, corner.m, 0, true, 0u, a);
    share_b(ROW, corner.n, 0, true, 0u, b);
    BARRIER();
    LOAD_HALF(early, 0u);
    ROLLED for (int step = 1; step < STEPS; ++step) {
        a = next_a;
        b = next_b;
        LOAD_HALF(late, FRAGMENT_K);
        fetch_a(ROW, corner.batch, corner.m, min(step + 1, STEPS - 1), true, next_a);
        fetch_b(ROW, corner.batch, corner.n, min(step + 1, STEPS - 1), true, next_b);
        MULTIPLY_ROWS(early, 0u, M_FRAGMENTS / 2);
        BARRIER();
        share_a(ROW, corner.m, step, true, 0u, a);
        share_b(ROW, corner.n, step, true, 0u, b);
        MULTIPLY_ROWS(early, M_FRAGMENTS / 2, M_FRAGMENTS);
        MULTIPLY_ROWS(late, 0u, M_FRAGMENTS / 2);
        BARRIER();
        LOAD_HALF(early, 0u);
        MULTIPLY_ROWS(late, M_FRAGMENTS / 2, M_FRAGMENTS);
    }
    LOAD_HALF(late, FRAGMENT_K);
    MULTIPLY_ROWS(early, 0u, M_FRAGMENTS);
    BARRIER();
    MULTIPLY_ROWS(late, 0u, M_FRAGMENTS);
    store_sums(ROW, corner.batch, corner.m, corner.n, sums);
}
