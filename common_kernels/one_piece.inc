// A launch of one piece. A row of arguments starts with its number of workgroups: a device that must
// fold them into a rectangle dispatches a few more.
KERNEL {
    if (GROUP < u32(WORD(0))) run_0(ROW_AT(0u), Index(GROUP));
}
