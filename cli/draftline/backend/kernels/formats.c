// The list of weight formats. To add one, see emit.h.
#include "formats.h"

extern const format q8_0_format, q4_0_format, q5_0_format, q5_1_format, q4_K_format, q5_K_format, q6_K_format;

const format *find_format(const char *name) {
    static const format *const ALL[] = {&q8_0_format, &q4_0_format, &q5_0_format, &q5_1_format,
                                        &q4_K_format, &q5_K_format, &q6_K_format};
    for (size_t i = 0; i < sizeof ALL / sizeof *ALL; i++)
        if (!strcmp(ALL[i]->name, name)) return ALL[i];
    return NULL;
}
