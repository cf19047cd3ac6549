/* Small safetensors checkpoints, written into a folder that is the test's working directory. */
#include "support/checkpoints.h"

#include <ftw.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

int checkpoints_enter(void **state) {
    char name[] = "checkpoints-XXXXXX";
    if (!mkdtemp(name) || chdir(name)) return -1;
    *state = getcwd(NULL, 0);
    return 0;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

int checkpoints_leave(void **state) {
    int failed = chdir("..") || nftw(*state, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return -failed;
}

static FILE *create(const char *path) {
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    return file;
}

static void put_json(FILE *file, const char *text) {
    for (; *text; text++) (void)putc_unlocked(*text == '\'' ? '"' : *text, file);
}

void checkpoints_write(const char *path, const char *header, uint64_t data_bytes) {
    FILE *file = create(path);
    uint64_t length = strlen(header);
    for (int i = 0; i < 8; i++) (void)putc_unlocked((uint8_t)(length >> 8 * i), file);
    put_json(file, header);
    for (uint64_t i = 0; i < data_bytes && i < 1 << 20; i++)
        (void)putc_unlocked(checkpoints_byte(i), file);
    assert_int_equal(fclose(file), 0);
    assert_int_equal(truncate(path, (off_t)(8 + length + data_bytes)), 0);
}

void checkpoints_write_text(const char *path, const char *text) {
    FILE *file = create(path);
    put_json(file, text);
    assert_int_equal(fclose(file), 0);
}

void checkpoints_write_bytes(const char *path, const void *bytes, size_t count) {
    FILE *file = create(path);
    assert_int_equal(fwrite(bytes, 1, count, file), count);
    assert_int_equal(fclose(file), 0);
}
