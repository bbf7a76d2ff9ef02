// A team of BLOCKS blocks that meet in global memory. The launch is cooperative, so all of them are running.
//
// Each team has a board, which starts as zeros: a counter for its barrier, and then a copy of the first bytes of
// shared memory in which every word has a mark above it. The mark is the iteration that posted the word, so a
// block can wait for the words themselves, and needs no barrier. Iterations take turns at two places.
//
// Generated: BOARDS, BOARD_BYTES, BARRIER_BYTES.
#define BOARD (BOARDS + u64(group / BLOCKS) * BOARD_BYTES)
#undef TEAM_BARRIER
#define TEAM_BARRIER() grid_barrier(BOARD)

// Together the blocks add 2**31, so the last to arrive flips the counter's top bit and leaves the rest zero.
FUNCTION void grid_barrier(u64 board) {
    __syncthreads();
    if (THREAD == 0u) {
        u32 added = GROUP % BLOCKS == 0u ? 0x80000000u - (BLOCKS - 1u) : 1u, before, now;
        asm volatile("atom.release.gpu.global.add.u32 %0, [%1], %2;" : "=r"(before) : "l"(board), "r"(added) : "memory");
        do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(now) : "l"(board) : "memory");
        while (((before ^ now) & 0x80000000u) == 0u);
    }
    __syncthreads();
}

#if SHARED_BYTES
FUNCTION u64 posted_at(u64 board, u32 at) { return board + BARRIER_BYTES + 2u * at; }

FUNCTION void post32(u64 board, Index iteration, u32 at, u32 bits) {
    u64 marked = join(bits, u32(iteration) + 1u);
    asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" :: "l"(posted_at(board, at)), "l"(marked) : "memory");
}

// Brings this iteration's words into shared memory: SPAN for each of the slices, which lie PITCH bytes apart.
template <u32 MOST_SLICES, u32 SPAN, u32 PITCH>
FUNCTION void receive(u64 board, Index iteration, u32 start, u32 slices) {
    constexpr u32 EACH = (MOST_SLICES * SPAN + THREADS - 1u) / THREADS, TOGETHER = EACH < 8u ? EACH : 8u;
    u32 mark = u32(iteration) + 1u, count = slices * SPAN;
    ROLLED for (u32 first = THREAD; first < count; first += TOGETHER * THREADS) {
        u32 at[TOGETHER];
        u64 words[TOGETHER];
        UNROLLED for (u32 k = 0u; k < TOGETHER; ++k) {
            u32 word = first + k * THREADS;
            at[k] = start + word / SPAN * PITCH + word % SPAN * 4u;
            words[k] = join(0u, word < count ? ~mark : mark);
        }
        for (bool missing = true; missing;) {
            UNROLLED for (u32 k = 0u; k < TOGETHER; ++k) {
                if (u32(words[k] >> 32) == mark) continue;
                asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(words[k]) : "l"(posted_at(board, at[k])) : "memory");
            }
            missing = false;
            UNROLLED for (u32 k = 0u; k < TOGETHER; ++k) missing |= u32(words[k] >> 32) != mark;
        }
        UNROLLED for (u32 k = 0u; k < TOGETHER; ++k) {
            if (first + k * THREADS < count) share32(at[k], u32(words[k]));
        }
    }
}
#endif
