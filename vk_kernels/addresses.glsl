// Arguments and global memory, by buffer device addresses.

// Set for a dispatch that is replayed. Its workgroups are exactly one row, and not asking for the size of the
// grid saves a small kernel a trip to memory.
layout(constant_id = 0) const bool TABLED = false;
#define ONE_ROW TABLED
#undef GROUP
#define GROUP (gl_WorkGroupID.x + (ONE_ROW ? 0u : gl_WorkGroupID.y * gl_NumWorkGroups.x))

// Words come as push constants, or in a table if they are too many or the dispatch is to be replayed.
layout(buffer_reference, buffer_reference_align = 16) restrict readonly buffer Table { u64 word[WORDS]; };
#if WORDS <= 16
layout(push_constant) uniform Arguments { u64 word[WORDS]; } arguments;
#define WORD(k) (TABLED ? Table(arguments.word[0]).word[k] : arguments.word[k])
#else
layout(push_constant) uniform Arguments { Table table; } arguments;
#define WORD(k) arguments.table.word[k]
#endif

layout(buffer_reference, buffer_reference_align = 1) buffer Global8 { uint8_t bits; };
layout(buffer_reference, buffer_reference_align = 2) buffer Global16 { uint16_t bits; };
layout(buffer_reference, buffer_reference_align = 4) buffer Global32 { u32 bits; };
layout(buffer_reference, buffer_reference_align = 8) buffer Global64 { Pair bits; };
layout(buffer_reference, buffer_reference_align = 16) buffer Global128 { Chunk bits; };

u32 load8(u64 address) { return u32(Global8(address).bits); }
u32 load16(u64 address) { return u32(Global16(address).bits); }
u32 load32(u64 address) { return Global32(address).bits; }
Pair load64(u64 address) { return Global64(address).bits; }
Chunk load128(u64 address) { return Global128(address).bits; }

void store8(u64 address, u32 bits) { Global8(address).bits = uint8_t(bits); }
void store16(u64 address, u32 bits) { Global16(address).bits = uint16_t(bits); }
void store32(u64 address, u32 bits) { Global32(address).bits = bits; }
void store64(u64 address, Pair bits) { Global64(address).bits = bits; }
void store128(u64 address, Chunk bits) { Global128(address).bits = bits; }

#if ATOMICS
layout(buffer_reference, buffer_reference_align = 4) coherent buffer Atomic32 { u32 bits; };
layout(buffer_reference, buffer_reference_align = 4) coherent buffer Signed32 { i32 bits; };
layout(buffer_reference, buffer_reference_align = 8) coherent buffer Atomic64 { u64 bits; };
layout(buffer_reference, buffer_reference_align = 8) coherent buffer Signed64 { i64 bits; };
layout(buffer_reference, buffer_reference_align = 4) coherent buffer AtomicFloat { f32 number; };
layout(buffer_reference, buffer_reference_align = 8) coherent buffer AtomicDouble { f64 number; };
#define atomic_add32(address, value) atomicAdd(Atomic32(address).bits, u32(value))
#define atomic_add64(address, value) atomicAdd(Atomic64(address).bits, u64(value))
#define atomic_add_f32(address, value) atomicAdd(AtomicFloat(address).number, value)
#define atomic_add_f64(address, value) atomicAdd(AtomicDouble(address).number, value)
#define atomic_min_i32(address, value) atomicMin(Signed32(address).bits, value)
#define atomic_min_u32(address, value) atomicMin(Atomic32(address).bits, value)
#define atomic_min_i64(address, value) atomicMin(Signed64(address).bits, value)
#define atomic_min_u64(address, value) atomicMin(Atomic64(address).bits, value)
#define atomic_max_i32(address, value) atomicMax(Signed32(address).bits, value)
#define atomic_max_u32(address, value) atomicMax(Atomic32(address).bits, value)
#define atomic_max_i64(address, value) atomicMax(Signed64(address).bits, value)
#define atomic_max_u64(address, value) atomicMax(Atomic64(address).bits, value)
#define compare_and_swap32(address, expected, value) atomicCompSwap(Atomic32(address).bits, expected, value)
#define compare_and_swap64(address, expected, value) atomicCompSwap(Atomic64(address).bits, expected, value)
#endif
