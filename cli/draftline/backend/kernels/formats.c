// Lists the weight formats that the kernels cover, and finds one by its name in ggml.
// A new format needs its unpacking functions with a FORMAT line, and its name here.
#include "formats.h"

#define EVERY_FORMAT(X)                                                                                    \
    X(f32) X(f16) X(bf16) X(q8_0) X(q6_K) X(q5_K) X(q5_1) X(q5_0) X(q4_K) X(q4_1) X(q4_0) X(iq4_xs) X(iq4_nl) \
    X(mxfp4) X(q3_K) X(q2_K) X(iq3_s) X(iq3_xxs) X(iq2_s) X(iq2_xs) X(iq2_xxs) X(iq1_m) X(iq1_s) X(tq2_0) X(tq1_0)

#define DECLARE(name) extern const format name##_format;
#define ADDRESS(name) &name##_format,
EVERY_FORMAT(DECLARE)

const format *find_format(const char *name) {
    static const format *const ALL[] = {EVERY_FORMAT(ADDRESS)};
    for (size_t i = 0; i < sizeof ALL / sizeof *ALL; i++)
        if (!strcmp(ALL[i]->name, name)) return ALL[i];
    return NULL;
}
