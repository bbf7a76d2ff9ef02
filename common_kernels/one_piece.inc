// A launch of one piece. A row of arguments starts with its number of workgroups: a device that must
// fold them into a rectangle dispatches a few more.
#ifndef ONE_ROW
#define ONE_ROW false
#endif
KERNEL {
    if (ONE_ROW || GROUP < u32(WORD(0))) run_0(ROW_AT(0u), Index(GROUP));
}
