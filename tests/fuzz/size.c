/* Any text is refused as a size in one line, or read as about the number that it starts with. */
#include <math.h>
#include <string.h>

#include "fuzz.h"

/* Some power of 1000 or 1024 turns the number into the bytes, give or take the rounding. */
static int some_unit_explains(double number, uint64_t bytes) {
    for (int power = 0; power <= 6; power++)
        for (int base = 1000; base <= 1024; base += 24)
            if (fabs(number * pow(base, power) - (double)bytes) <= 1 + (double)bytes * 1e-6)
                return 1;
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *text = strndup((const char *)data, size);
    if (!text) abort();
    const uint64_t untouched = 0xDEADBEEF;
    uint64_t bytes = untouched;
    noria_error err;
    noria_status status = noria_parse_size(text, &bytes, &err);
    if (status != NORIA_OK) {
        REQUIRE(status == NORIA_E_INVALID && bytes == untouched);
        require_one_line(&err);
    } else if (bytes == NORIA_AUTO) {
        REQUIRE(strcasestr(text, "auto") != NULL);
    } else if (!strpbrk(text, ",_' \xC2\xE2")) { /* strtod() knows no digit groups */
        REQUIRE(some_unit_explains(strtod(text, NULL), bytes));
    }
    free(text);
    return 0;
}
