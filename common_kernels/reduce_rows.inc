// A chain of folds along rows. A team brings its rows onto the chip once, finds each fold's total in turn,
// and stores the results. A team past the end takes the last item again, to keep the barriers whole.
//
// Generated: BLOCKS, item_count, run_rows.
FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    Index items = OWN(item_count)(ROW), item = team_item(group / BLOCKS);
    OWN(run_rows)(ROW, min(item, items - 1), item < items, group % BLOCKS * TEAM + Index(team_member()));
}
