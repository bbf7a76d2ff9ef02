// The plain fold: each thread walks all the terms of one output.
//
// Generated: Total, START, STEPS, item_count, fold_step, finish.
FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    Index item = group * THREADS + Index(THREAD);
    if (item >= OWN(item_count)(ROW)) return;
    Total total = START;
    for (int turn = 0; turn < STEPS; ++turn) total = OWN(fold_step)(ROW, item, Index(turn), total);
    OWN(finish)(ROW, item, total);
}
