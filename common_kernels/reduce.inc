// A fold that streams its terms. An item is the LANES outputs that a thread keeps totals for, and a turn is
// the terms that it loads for them together. The members of a team take the turns in rotation.
//
// Generated: UNROLL, LANES, START, OVERHANGS, item_count, turn_count, Totals, Held, clear_of_ends, load_turn,
// fold_turn. `finish` is from reduce_direct.inc or reduce_regrouped.inc.
FUNCTION Totals OWN(fold_batch)(ROW_PARAMETER, Index item, Index first, bool whole, Totals totals) {
    Index turns = OWN(turn_count)(ROW), own = first + Index(team_member());
    // A thread past the end loads the last turn again, which costs less than a branch between loads.
#define TURN(k) (whole ? own + k * TEAM : min(own + k * TEAM, turns - 1))
    OWN(Held) held[UNROLL];
#if OVERHANGS
    bool clear = true;
    UNROLLED for (int k = 0; k < UNROLL; ++k) clear = OWN(clear_of_ends)(ROW, item, TURN(k)) && clear;
    if (!clear) {
        ROLLED for (int k = 0; k < UNROLL && own + k * TEAM < turns; ++k) {
            OWN(load_turn)(ROW, item, own + k * TEAM, true, false, held[0]);
            totals = OWN(fold_turn)(ROW, held[0], totals);
        }
        return totals;
    }
#endif
    UNROLLED for (int k = 0; k < UNROLL; ++k) {
        OWN(load_turn)(ROW, item, TURN(k), whole || own + k * TEAM < turns, true, held[k]);
    }
    UNROLLED for (int k = 0; k < UNROLL; ++k) totals = OWN(fold_turn)(ROW, held[k], totals);
    return totals;
#undef TURN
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
    OWN(finish)(ROW, group, totals);
}
