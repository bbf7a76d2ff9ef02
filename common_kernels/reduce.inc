// A fold that streams its terms. An item is the LANES outputs that a thread keeps totals for, and a turn is
// the terms that it loads for them together. The members of a team take the turns in rotation.
//
// Generated: UNROLL, LANES, START, item_count, turn_count, Totals, Held, load_turn, fold_turn, finish.
FUNCTION Totals OWN(fold_batch)(ROW_PARAMETER, Index item, Index first, bool whole, Totals totals) {
    Index turns = OWN(turn_count)(ROW);
    OWN(Held) held[UNROLL];
    UNROLLED for (int k = 0; k < UNROLL; ++k) {
        // A thread past the end loads the last turn again, which costs less than a branch between loads.
        Index turn = first + Index(team_member()) + k * TEAM;
        OWN(load_turn)(ROW, item, whole ? turn : min(turn, turns - 1), whole || turn < turns, held[k]);
    }
    UNROLLED for (int k = 0; k < UNROLL; ++k) totals = OWN(fold_turn)(ROW, held[k], totals);
    return totals;
}

FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    Index items = OWN(item_count)(ROW), turns = OWN(turn_count)(ROW), item = min(team_item(group), items - 1);
    Totals totals;
    UNROLLED for (int lane = 0; lane < LANES; ++lane) totals.lane[lane] = START;

    Index first = 0;
    ROLLED for (; first + TEAM * UNROLL <= turns; first += TEAM * UNROLL) {
        totals = OWN(fold_batch)(ROW, item, first, true, totals);
    }
    if (first < turns) totals = OWN(fold_batch)(ROW, item, first, false, totals);

    UNROLLED for (int lane = 0; lane < LANES; ++lane) totals.lane[lane] = team_total_0(totals.lane[lane]);
    if (team_member() == 0u && team_item(group) < items) OWN(finish)(ROW, item, totals);
}
