// Words that workgroups of one dispatch pass to one another. Each says for itself whether it has been written.
#extension GL_KHR_memory_scope_semantics : require
layout(buffer_reference, buffer_reference_align = 8) coherent buffer Posted { u64 bits; };

u64 load_posted(u64 address) { return atomicLoad(Posted(address).bits, gl_ScopeDevice, 0, 0); }
void store_posted(u64 address, u64 bits) { atomicStore(Posted(address).bits, bits, gl_ScopeDevice, 0, 0); }

// Brings an address into the cache that all workgroups share. The result is at most 255, and means nothing.
u32 prefetch(u64 address) { return load8(address); }
