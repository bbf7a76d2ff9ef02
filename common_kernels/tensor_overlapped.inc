// A tile so large that no other shares its multiprocessor, and shared memory holds a single step of it. A step
// is two fragments deep. Once a subgroup holds both halves in registers, the next step is staged while it
// multiplies them, so it has work in hand at both barriers. The next tile's first steps set off before this one's
// stores.
//
// Generated: TILES.
#define HALF_STEP(name) Fragment_a name##_a[M_FRAGMENTS]; Fragment_b name##_b[N_FRAGMENTS]

#define LOAD_HALF(name, k) \
    UNROLLED for (u32 j = 0u; j < N_FRAGMENTS; ++j) name##_b[j] = fragment_b(0u, OWN_COLUMN + j * FRAGMENT_N, k); \
    UNROLLED for (u32 i = 0u; i < M_FRAGMENTS; ++i) name##_a[i] = fragment_a(0u, OWN_ROW + i * FRAGMENT_M, k)

#define MULTIPLY_ROWS(name, first, end) \
    UNROLLED for (u32 i = first; i < end; ++i) \
        UNROLLED for (u32 j = 0u; j < N_FRAGMENTS; ++j) \
            sums[i * N_FRAGMENTS + j] = multiply_fragments(name##_a[i], name##_b[j], sums[i * N_FRAGMENTS + j])

// Tiles that run together share their sides, and would all wait for the same lines at every step. So each takes
// every ROUND steps in an order of its own: it waits for memory at the first, and others have fetched the rest.
#define ROUND 8
struct Step { Fetched_a a; Fetched_b b; };

FUNCTION Step fetch_step(ROW_PARAMETER, Corner corner, int turn) {
    Count place = Count(corner.m) / (DOWN * SUBGROUP_ROWS) + Count(corner.n) / (ACROSS * SUBGROUP_COLUMNS);
    int step = turn < STEPS / ROUND * ROUND ? turn ^ int(place % ROUND) : min(turn, STEPS - 1);
    Step fetched;
    fetch_a(ROW, corner.batch, corner.m, step, true, fetched.a);
    fetch_b(ROW, corner.batch, corner.n, step, true, fetched.b);
    return fetched;
}

// Every step is whole, so it does not matter which this is.
FUNCTION void share_step(ROW_PARAMETER, Corner corner, Step fetched) {
    share_a(ROW, corner.m, 0, true, 0u, fetched.a);
    share_b(ROW, corner.n, 0, true, 0u, fetched.b);
}

FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    Corner corner = corner_of(ROW, group);
    Step due = fetch_step(ROW, corner, 0), next = fetch_step(ROW, corner, 1);
    ROLLED for (Index number = group; number < TILES; number += GROUPS) {
        Sums sums[M_FRAGMENTS * N_FRAGMENTS];
        UNROLLED for (u32 k = 0u; k < M_FRAGMENTS * N_FRAGMENTS; ++k) sums[k] = no_sums();
        HALF_STEP(early);
        HALF_STEP(late);
        share_step(ROW, corner, due);
        BARRIER();
        LOAD_HALF(early, 0u);
        ROLLED for (int turn = 1; turn < STEPS; ++turn) {
            due = next;
            LOAD_HALF(late, FRAGMENT_K);
            next = fetch_step(ROW, corner, turn + 1);
            MULTIPLY_ROWS(early, 0u, M_FRAGMENTS / 2);
            BARRIER();
            share_step(ROW, corner, due);
            MULTIPLY_ROWS(early, M_FRAGMENTS / 2, M_FRAGMENTS);
            MULTIPLY_ROWS(late, 0u, M_FRAGMENTS / 2);
            BARRIER();
            LOAD_HALF(early, 0u);
            MULTIPLY_ROWS(late, M_FRAGMENTS / 2, M_FRAGMENTS);
        }
        LOAD_HALF(late, FRAGMENT_K);
        Corner done = corner;
        corner = corner_of(ROW, min(number + GROUPS, TILES - 1));
        MULTIPLY_ROWS(early, 0u, M_FRAGMENTS);
        BARRIER();
        MULTIPLY_ROWS(late, 0u, M_FRAGMENTS);
        due = fetch_step(ROW, corner, 0);
        next = fetch_step(ROW, corner, 1);
        store_sums(ROW, done.batch, done.m, done.n, sums);
        BARRIER();
    }
}
