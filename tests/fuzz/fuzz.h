/* What the fuzz targets share. */
#ifndef NORIA_FUZZ_H
#define NORIA_FUZZ_H

#include <stdio.h>
#include <stdlib.h>

#include "noria.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define REQUIRE(condition) require(condition, #condition)

static inline void require(int holds, const char *condition) {
    if (holds) return;
    (void)fprintf(stderr, "does not hold: %s\n", condition);
    abort();
}

static inline void require_one_line(const noria_error *err) {
    REQUIRE(err->message[0] != 0);
    for (const char *c = err->message; *c; c++) REQUIRE((unsigned char)*c >= ' ');
}

#endif
