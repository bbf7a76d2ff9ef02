// Who does what in a tensor-core product. A team of DOWN x ACROSS subgroups takes one tile of one product,
// and a workgroup holds TEAMS of them. Each subgroup sums M_FRAGMENTS x N_FRAGMENTS fragments.
#define TEAM (DOWN * ACROSS * SUBGROUP)
#define OWN_TEAM (TEAMS == 1 ? 0u : SUBGROUP_NUMBER / (DOWN * ACROSS))
#define OWN_SUBGROUP (SUBGROUP_NUMBER % (DOWN * ACROSS))
#define MEMBER (OWN_SUBGROUP * SUBGROUP + LANE_NUMBER)
#define SUBGROUP_ROWS (M_FRAGMENTS * FRAGMENT_M)
#define SUBGROUP_COLUMNS (N_FRAGMENTS * FRAGMENT_N)
#define OWN_ROW (OWN_SUBGROUP / ACROSS * SUBGROUP_ROWS)
#define OWN_COLUMN (OWN_SUBGROUP % ACROSS * SUBGROUP_COLUMNS)
#define DEPTH (K_FRAGMENTS * FRAGMENT_K)

FUNCTION u32 leading_halves(u32 word, Index count) { return count > 1 ? word : count > 0 ? word & 0xffffu : 0u; }

// The first `count` 16-bit elements, and then zeros.
FUNCTION Chunk leading(Chunk bits, Index count) {
    return make_chunk(leading_halves(bits.x, count), leading_halves(bits.y, count - 2),
                      leading_halves(bits.z, count - 4), leading_halves(bits.w, count - 6));
}
