// A team is TEAM threads, APART from one another, that share the terms of one item's folds. Either its
// members are neighbours, or the teams are: whichever makes neighbouring threads read neighbouring bytes.
//
// Generated: TEAM and APART, both powers of two.
FUNCTION u32 team_member() { return THREAD / u32(APART) % u32(TEAM); }

FUNCTION Index team_item(Index group) {
    return group * (THREADS / TEAM) + Index(THREAD / u32(APART * TEAM) * u32(APART) + THREAD % u32(APART));
}
