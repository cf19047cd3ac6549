/* The casts: known values for the scalar reference, and the vector kernels against it.
 * tests/python/test_casts.py holds them to PyTorch itself. */
#include "convert/kernels.h"
#include "support/disk.h"

enum { F32 = NORIA_DTYPE_F32, F16, BF16, E4M3, E5M2 };

#define PATTERNS 65536

static uint32_t inputs[PATTERNS];
static unsigned char actual[4 * PATTERNS], expected[4 * PATTERNS];

static void test_the_reference_gives_known_values(void **state) {
    (void)state;
    static const uint32_t cases[][4] = {
        {F32, F16, 0x3F801000, 0x3C00},  {F32, F16, 0x3F803000, 0x3C02}, /* ties go to even */
        {F32, F16, 0x3F801001, 0x3C01},  {F32, F16, 0x477FEFFF, 0x7BFF},
        {F32, F16, 0x477FF000, 0x7C00},  {F32, F16, 0x33000000, 0x0000},
        {F32, F16, 0xB3000001, 0x8001},  {F32, F16, 0x387FE000, 0x0400},
        {F32, F16, 0xFFA12345, 0xFF09},  {F32, BF16, 0x3F808000, 0x3F80},
        {F32, BF16, 0x3F818000, 0x3F82}, {F32, BF16, 0x7F7F8000, 0x7F80},
        {F32, BF16, 0x007FFFFF, 0x0080}, {F32, BF16, 0x7F800001, NORIA_BF16_NAN_OF_F32},
        {F16, F32, 0x0001, 0x33800000},  {F16, F32, 0xFC00, 0xFF800000},
        {F16, F32, 0x7C01, 0x7FC02000},  {F16, BF16, 0xFD23, 0x7FC0},
        {BF16, F32, 0x7F81, 0x7F810000}, {BF16, F16, 0x4780, 0x7C00},
        {E4M3, F32, 0x7E, 0x43E00000},   {E4M3, F32, 0x81, 0xBB000000},
        {E4M3, F16, 0xFF, 0xFF80},       {E4M3, BF16, 0xFF, 0x7FC0},
        {E5M2, F32, 0x7C, 0x7F800000},   {E5M2, F16, 0x7D, 0x7F00},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        uint32_t result = 0;
        noria_casts_scalar.cast[cases[i][0]][cases[i][1]](&result, &cases[i][2], 1);
        assert_int_equal(result, cases[i][3]);
    }
}

static void assert_agrees(noria_dtype from, noria_dtype to) {
    noria_casts_scalar.cast[from][to](expected, inputs, PATTERNS);
    noria_cast_find(from, to)(actual, inputs, PATTERNS);
    assert_true(memcmp(actual, expected, PATTERNS * noria_dtype_bytes(to)) == 0);
}

static void check_every_input(noria_dtype from, noria_dtype to) {
    if (from == NORIA_DTYPE_F32) return;
    size_t width = noria_dtype_bytes(from);
    for (uint32_t i = 0; i < PATTERNS; i++) memcpy((char *)inputs + i * width, &i, width);
    assert_agrees(from, to);
}

/* Every top half, with each bottom half that is a tie at some bit, and its two neighbours. */
static void check_rounding_edges(noria_dtype from, noria_dtype to) {
    if (from != NORIA_DTYPE_F32) return;
    for (uint32_t tie = 0; tie < 0x10000; tie += 0x1000) {
        for (uint32_t low = tie - 1; low != tie + 2; low++) {
            for (uint32_t i = 0; i < PATTERNS; i++) inputs[i] = (i << 16) + low;
            assert_agrees(from, to);
        }
    }
}

static void check_odd_places(noria_dtype from, noria_dtype to) {
    disk_pattern(inputs, 0, sizeof inputs, 1);
    static const size_t counts[] = {0, 1, 7, 8, 15, 16, 17, 31, 32, 33, 95, 1001, 60001};
    for (size_t i = 0; i < sizeof counts / sizeof *counts; i++) {
        for (size_t shift = 0; shift < 40; shift += shift < 4 ? 1 : 14) {
            size_t checked = counts[i] * noria_dtype_bytes(to) + 256;
            memset(actual, 0xA5, checked);
            memset(expected, 0xA5, checked);
            const char *src = (char *)inputs + shift * 3 % 5;
            noria_casts_scalar.cast[from][to](expected + shift, src, counts[i]);
            noria_cast_find(from, to)(actual + shift, src, counts[i]);
            assert_true(memcmp(actual, expected, checked) == 0);
        }
    }
}

static void for_each_cast(void (*check)(noria_dtype, noria_dtype)) {
#define CHECK(from, to) check(NORIA_DTYPE_##from, NORIA_DTYPE_##to);
    NORIA_EACH_CAST(CHECK)
}

static void test_vector_kernels_agree_on_every_8_and_16_bit_input(void **state) {
    (void)state;
    for_each_cast(check_every_input);
}

static void test_vector_kernels_agree_on_fp32_rounding_edges(void **state) {
    (void)state;
    for_each_cast(check_rounding_edges);
}

static void test_any_length_and_alignment_writes_just_its_own_bytes(void **state) {
    (void)state;
    for_each_cast(check_odd_places);
}

static void test_casts_that_do_not_exist_are_not_found(void **state) {
    (void)state;
    assert_null(noria_cast_find(NORIA_DTYPE_F32, NORIA_DTYPE_F32));
    assert_null(noria_cast_find(NORIA_DTYPE_F32, NORIA_DTYPE_F8_E4M3));
    assert_null(noria_cast_find(NORIA_DTYPE_RAW, NORIA_DTYPE_F16));
    assert_null(noria_cast_find((noria_dtype)-1, (noria_dtype)99));
    assert_int_equal(noria_dtype_bytes(NORIA_DTYPE_RAW), 1);
    assert_int_equal(noria_dtype_bytes((noria_dtype)99), 0);
}

int main(void) {
    print_message("kernels: %s\n", noria_cast_kernels());
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_reference_gives_known_values),
        cmocka_unit_test(test_vector_kernels_agree_on_every_8_and_16_bit_input),
        cmocka_unit_test(test_vector_kernels_agree_on_fp32_rounding_edges),
        cmocka_unit_test(test_any_length_and_alignment_writes_just_its_own_bytes),
        cmocka_unit_test(test_casts_that_do_not_exist_are_not_found),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
