// The end of a streaming fold, where all totals go through shared memory, and neighbouring threads then
// finish neighbouring outputs. The TOGETHER members that share a subgroup shuffle first, and make one part.
// There are slots for only SLOTS parts, which the others join in rounds: shared memory comes out of the cache.
//
// Generated: LANES, Lane, LANE_BYTES, TOGETHER, SLOTS, item_count, finish_lane.
#define TEAMS u32(THREADS / TEAM)

// An odd pitch keeps the teams on different banks.
FUNCTION u32 OWN(slot)(u32 part, u32 team, u32 lane) {
    return ((part * TEAMS + team) * u32(LANES | 1) + lane) * u32(LANE_BYTES);
}

FUNCTION Lane OWN(total_at)(u32 at) {
    return from_bits_0(join(shared32(at, 0u), LANE_BYTES == 8 ? shared32(at, 4u) : 0u));
}

FUNCTION void OWN(share_totals)(u32 part, bool joining, Totals totals) {
    UNROLLED for (int lane = 0; lane < LANES; ++lane) {
        u32 at = OWN(slot)(part, u32(team_item(0)), u32(lane));
        u64 bits = to_bits_0(joining ? combine_0(OWN(total_at)(at), totals.lane[lane]) : totals.lane[lane]);
        share32(at, u32(bits));
        if (LANE_BYTES == 8) share32(at + 4u, u32(bits >> 32));
    }
}

FUNCTION void OWN(finish)(ROW_PARAMETER, Index group, Totals totals) {
    UNROLLED for (int lane = 0; lane < LANES; ++lane) totals.lane[lane] = among_0(totals.lane[lane], TOGETHER);
    u32 own = team_member() / u32(TOGETHER);
    UNROLLED for (u32 number = 0u; number < u32(TEAM / TOGETHER / SLOTS); ++number) {
        if (team_member() % u32(TOGETHER) == 0u && own / u32(SLOTS) == number) {
            OWN(share_totals)(own % u32(SLOTS), number > 0u, totals);
        }
        BARRIER();
    }
    for (u32 first = 0u; first < TEAMS * u32(LANES); first += u32(THREADS)) {
        u32 team = (first + THREAD) / u32(LANES), lane = (first + THREAD) % u32(LANES);
        Index item = group * Index(TEAMS) + Index(team);
        if (team >= TEAMS || item >= OWN(item_count)(ROW)) return;
        Lane total = OWN(total_at)(OWN(slot)(0u, team, lane));
        for (u32 part = 1u; part < u32(SLOTS); ++part) {
            total = combine_0(total, OWN(total_at)(OWN(slot)(part, team, lane)));
        }
        OWN(finish_lane)(ROW, item, Index(lane), total);
    }
}
#undef TEAMS
