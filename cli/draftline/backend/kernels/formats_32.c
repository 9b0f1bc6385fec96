// How each weight format unpacks. A format is a function that emits its blocks, and a line in the list.
#include "emit.h"

INLINE void load_block(const uint8_t *at, size_t stride, vu out[8]) {
    load_columns(at, stride, out);
    load_columns(at + 16, stride, out + 4);
}

// An F16 scale, then 32 signed bytes.
INLINE void q8_0(const uint8_t *at, size_t stride, sink *s) {
    weight_block b;
    b.scale = b.second = load_f16_column(at, stride);
    load_block(at + 2, stride, b.bytes);
    UNROLL for (int k = 0; k < 8; k++) b.bytes[k] ^= DOT_SIGNED_WEIGHTS ? 0 : 0x80808080;
    emit(s, &b);
}
// Thirty-two products of whole bytes are too many for 16 bits.
FORMAT(q8_0, "q8_0", 32, 34, DOT_IN_16_BITS ? HALVES : WHOLE, DOT_SIGNED_WEIGHTS ? 0 : 128, 255);

const format *find_format(const char *name) {
    static const format *const ALL[] = {&q8_0_format};
    for (size_t i = 0; i < sizeof ALL / sizeof *ALL; i++)
        if (!strcmp(ALL[i]->name, name)) return ALL[i];
    return NULL;
}
