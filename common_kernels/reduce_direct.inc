// The end of a streaming fold, where the first member of each team finishes all of its item's outputs.
//
// Generated: LANES, RAGGED, item_count, finish_item, finish_lane.
FUNCTION void OWN(finish)(ROW_PARAMETER, Index group, Totals totals) {
    UNROLLED for (int lane = 0; lane < LANES; ++lane) totals.lane[lane] = team_total_0(totals.lane[lane]);
    Index item = team_item(group);
    if (team_member() != 0u || item >= OWN(item_count)(ROW)) return;
    if (OWN(finish_item)(ROW, item, totals)) return;
#if RAGGED
    UNROLLED for (int lane = 0; lane < LANES; ++lane) OWN(finish_lane)(ROW, item, Index(lane), totals.lane[lane]);
#endif
}
