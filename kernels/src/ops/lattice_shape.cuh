constexpr u32 NO_ROW = 0xffffffffu;

// The row in the logits of a lattice's slot, which is numbered over all blocks without their anchors.
INLINE u32 row_of(Rows<const u32> slot_rows, int slots, int slot) { return *slot_rows[slot + slot / slots + 1]; }
