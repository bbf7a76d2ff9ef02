// What every family shares: arguments, and 16-byte accesses to views that are not 16-byte aligned.

// Each piece of a launch has its own row of arguments.
#define ROW ROW_AT(row)
#define ARGUMENT(k) WORD(row + k)

FUNCTION u64 join(u32 low, u32 high) { return u64(low) | (u64(high) << 32); }

// x / d for x < 2^31, where the host has packed a multiplier and a shift for d.
FUNCTION u32 divide_by(u32 x, u64 divider) { return (multiply_high(x, u32(divider)) + x) >> u32(divider >> 32); }

// One store, so that the site and the index of racing reports stay together.
FUNCTION void report_fault(u64 record, u64 site, i64 index) {
    store128(record, make_chunk(u32(site), u32(site >> 32), u32(index), u32(u64(index) >> 32)));
}

// The 16 bytes at `address`, reading only those in low..high: the slow way, for a buffer's two ends.
FUNCTION Chunk load_end(u64 address, u64 low, u64 high) {
    u64 front = u64(0), back = u64(0);
    ROLLED for (u32 k = 0u; k < 16u; ++k) {
        u64 at = address + u64(k);
        u64 bits = at >= low && at < high ? u64(load8(at)) << (8u * (k & 7u)) : u64(0);
        if (k < 8u) front |= bits; else back |= bits;
    }
    return make_chunk(u32(front), u32(front >> 32), u32(back), u32(back >> 32));
}

// The one or two aligned chunks that hold up to 16 bytes at an unaligned address. The second is the next
// thread's first, so it costs the cache a hit and the memory nothing.
struct Window { Chunk first; Chunk second; };

// Whether all of the window at `address` lies in its buffer.
FUNCTION bool window_fits(u64 address, u64 low, u64 high) {
    u64 first = address & ~u64(15);
    return first >= low && first + u64(32) <= high;
}

// Only the chunks that hold bytes first..end of the 16. No loop and no else-branch, so that a thread's
// windows are all in flight together.
FUNCTION Window load_window(u64 address, int first, int end, bool wanted) {
    Window window;
    window.first = window.second = make_chunk(0u, 0u, 0u, 0u);
    u64 aligned = address & ~u64(15);
    int skew = int(u32(address) & 15u);
    if (wanted && skew + first < 16) window.first = load128(aligned);
    if (wanted && skew + end > 16) window.second = load128(aligned + u64(16));
    return window;
}

// The 16 bytes of a window that start at `address`: shifted by 8 bytes, by 4, and then by the rest.
FUNCTION Chunk realign(Window window, u32 address) {
    Chunk p = window.first, q = window.second;
    bool by8 = (address & 8u) != 0u, by4 = (address & 4u) != 0u;
    u32 a = by8 ? p.z : p.x, b = by8 ? p.w : p.y, c = by8 ? q.x : p.z;
    u32 d = by8 ? q.y : p.w, e = by8 ? q.z : q.x, f = by8 ? q.w : q.y;
    a = by4 ? b : a; b = by4 ? c : b; c = by4 ? d : c; d = by4 ? e : d; e = by4 ? f : e;
    u32 bits = 8u * (address & 3u);
    return make_chunk(funnel(a, b, bits), funnel(b, c, bits), funnel(c, d, bits), funnel(d, e, bits));
}

FUNCTION u32 spliced_word(u32 front, u32 back, int cut, u32 width) {
    if (width >= 4u) return cut > 0 ? front : back;
    u32 mask = u32(u64(0xffffffffu) << u32(min(max(8 * cut, 0), 32)));
    return (front & ~mask) | (back & mask);
}

// The bytes of `front` up to `cut`, which lies between elements of `width` bytes, and then those of `back`.
FUNCTION Chunk spliced(Chunk front, Chunk back, int cut, u32 width) {
    return make_chunk(spliced_word(front.x, back.x, cut, width), spliced_word(front.y, back.y, cut - 4, width),
                      spliced_word(front.z, back.z, cut - 8, width), spliced_word(front.w, back.w, cut - 12, width));
}

// Those bytes of a word that `wanted` has a bit for, in elements of `width` bytes.
FUNCTION void store_word_part(u64 address, u32 bits, u32 wanted, u32 width) {
    if ((wanted & 15u) == 15u) {
        store32(address, bits);
    } else if (width < 4u) {
        UNROLLED for (u32 k = 0u; k < 4u; k += width) {
            if ((wanted & (1u << k)) == 0u) continue;
            if (width == 2u) store16(address + u64(k), bits >> (8u * k));
            else store8(address + u64(k), bits >> (8u * k));
        }
    }
}

FUNCTION void store_pair_part(u64 address, u32 low, u32 high, u32 wanted, u32 width) {
    if ((wanted & 255u) == 255u) {
        store64(address, make_pair(low, high));
    } else if (width < 8u) {
        store_word_part(address, low, wanted, width);
        store_word_part(address + u64(4), high, wanted >> 4, width);
    }
}

// Bytes first..end of an aligned chunk, where 0 <= first < end <= 16. Only a row's ends are partial.
FUNCTION void store_part(u64 address, Chunk bits, u32 first, u32 end, u32 width) {
    if (end - first == 16u) {
        store128(address, bits);
        return;
    }
    u32 wanted = (1u << end) - (1u << first);
    store_pair_part(address, bits.x, bits.y, wanted, width);
    store_pair_part(address + u64(8), bits.z, bits.w, wanted >> 8, width);
}
