// What the threads that carry a loop need in order to hand values to one another.

// Global memory that the loop itself writes. A barrier alone orders only shared memory.
#if THROUGH_MEMORY
#define VISIBLE coherent
#define WORKGROUP_BARRIER() groupMemoryBarrier(); barrier()
#else
#define VISIBLE
#define WORKGROUP_BARRIER() barrier()
#endif
#define TEAM_BARRIER() barrier()

#ifndef BINDINGS
layout(buffer_reference, buffer_reference_align = 1) VISIBLE buffer State8 { uint8_t bits; };
layout(buffer_reference, buffer_reference_align = 2) VISIBLE buffer State16 { uint16_t bits; };
layout(buffer_reference, buffer_reference_align = 4) VISIBLE buffer State32 { u32 bits; };
layout(buffer_reference, buffer_reference_align = 8) VISIBLE buffer State64 { Pair bits; };

u32 reload8(u64 address) { return u32(State8(address).bits); }
u32 reload16(u64 address) { return u32(State16(address).bits); }
u32 reload32(u64 address) { return State32(address).bits; }
Pair reload64(u64 address) { return State64(address).bits; }

void publish8(u64 address, u32 bits) { State8(address).bits = uint8_t(bits); }
void publish16(u64 address, u32 bits) { State16(address).bits = uint16_t(bits); }
void publish32(u64 address, u32 bits) { State32(address).bits = bits; }
void publish64(u64 address, Pair bits) { State64(address).bits = bits; }
#endif
