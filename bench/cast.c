/* Prints each cast's speed as a ratio to memcpy of as many bytes as the cast's larger side.
 *
 * As in the loader threads, a buffer far larger than the caches is filled a piece at a time. memcpy
 * may go in pieces or at once, whichever is faster. They take turns, and each ratio is the median
 * of the turns, with the least and the greatest. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "convert/kernels.h"
#include "memory/host.h"

#define BUFFER_BYTES (256 * NORIA_MIB)
#define PIECE_BYTES NORIA_MIB
#define TURNS 9

static char *source, *target;

static void copy(void *dst, const void *src, size_t count) { memcpy(dst, src, count); }

static double seconds_of(noria_cast_fn run, size_t in, size_t out, size_t piece_bytes) {
    size_t count = piece_bytes / noria_max(in, out);
    uint64_t start_ns = noria_now_ns();
    for (size_t piece = 0; piece < BUFFER_BYTES / piece_bytes; piece++)
        run(target + piece * count * out, source + piece * count * in, count);
    return (double)(noria_now_ns() - start_ns) / 1e9;
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void measure(const char *name, noria_dtype from, noria_dtype to) {
    double ratios[TURNS];
    double rates[TURNS];
    for (size_t turn = 0; turn < TURNS; turn++) {
        double copying =
            fmin(seconds_of(copy, 1, 1, PIECE_BYTES), seconds_of(copy, 1, 1, BUFFER_BYTES));
        double casting = seconds_of(noria_cast_find(from, to), noria_dtype_bytes(from),
                                    noria_dtype_bytes(to), PIECE_BYTES);
        ratios[turn] = copying / casting;
        rates[turn] = (double)BUFFER_BYTES / 1e9 / casting;
    }
    qsort(ratios, TURNS, sizeof *ratios, compare);
    qsort(rates, TURNS, sizeof *rates, compare);
    printf("%-16s %6.1f %6.2f (%.2f to %.2f)\n", name, rates[TURNS / 2], ratios[TURNS / 2],
           ratios[0], ratios[TURNS - 1]);
}

int main(void) {
    noria_error err;
    if (noria_host_alloc(BUFFER_BYTES, (void **)&source, &err) != NORIA_OK ||
        noria_host_alloc(BUFFER_BYTES, (void **)&target, &err) != NORIA_OK) {
        (void)fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    for (uint64_t i = 0; i < BUFFER_BYTES; i++) source[i] = (char)(i * 0x9E3779B97F4A7C15U >> 56);
    memset(target, 1, BUFFER_BYTES);

    printf("%-16s %6s %6s\n", noria_cast_kernels(), "GB/s", "of memcpy's speed (target: 0.80)");
#define MEASURE(from, to) measure(#from " to " #to, NORIA_DTYPE_##from, NORIA_DTYPE_##to);
    NORIA_EACH_CAST(MEASURE)
    return 0;
}
