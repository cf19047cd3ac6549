/* The spill file and its extents. */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "faults/fixture.h"
#include "storage/file.h"
#include "storage/spill.h"

#define EXTENT (256 * NORIA_KIB)

static _Alignas(4096) char buffer[EXTENT];

static noria_spill *open_spill(const char *dir) {
    noria_spill *spill = NULL;
    assert_ok(noria_spill_open(dir, &spill, NULL));
    return spill;
}

static uint64_t put(noria_spill *spill, uint64_t seed) {
    uint64_t offset = 0;
    disk_pattern(buffer, 0, EXTENT, seed);
    assert_ok(noria_spill_alloc(spill, EXTENT - 5, &offset, NULL));
    assert_ok(noria_spill_write(spill, offset, EXTENT - 5, buffer, NULL));
    return offset;
}

static void assert_holds(noria_spill *spill, uint64_t offset, uint64_t seed) {
    memset(buffer, 0, EXTENT);
    assert_ok(noria_spill_read(spill, offset, EXTENT - 5, buffer, NULL));
    assert_true(disk_matches(buffer, 0, EXTENT, seed));
}

/* The file has no name, so it is reached through its descriptor. */
static struct stat find_file(char path[32]) {
    struct stat status = {0};
    for (int fd = 3; fd < 256; fd++) {
        (void)snprintf(path, 32, "/proc/self/fd/%d", fd);
        if (fstat(fd, &status) == 0 && S_ISREG(status.st_mode) && status.st_nlink == 0)
            return status;
    }
    fail_msg("no nameless file is open");
    return status;
}

static uint64_t disk_use(void) { return (uint64_t)find_file((char[32]){0}).st_blocks * 512; }

static void test_the_file_is_private_nameless_uncached_and_made_at_first_use(void **state) {
    (void)state;
    static const unsigned filesystems[] = {0, QUIRK_NO_TMPFILE, QUIRK_NO_DIRECT_OPEN,
                                           QUIRK_NO_DIRECT_TRANSFER,
                                           QUIRK_SHORT_TRANSFERS | QUIRK_INTERRUPTS};
    for (size_t i = 0; i < sizeof filesystems / sizeof *filesystems; i++) {
        faults_set_quirks(filesystems[i]);
        noria_spill *spill = open_spill("new/folder");
        assert_int_equal(disk_count_entries("."), 0);
        uint64_t first = put(spill, 1);
        uint64_t second = put(spill, 2);
        assert_holds(spill, first, 1);
        assert_holds(spill, second, 2);
        char path[32];
        assert_int_equal(find_file(path).st_mode & 0777, 0600);
        assert_int_equal(disk_cached_bytes(path), 0);
        assert_true(rmdir("new/folder") == 0 && rmdir("new") == 0);
        noria_spill_close(spill);
    }
}

static void test_the_default_folder_is_in_the_users_cache(void **state) {
    setenv("HOME", *state, 1);
    unsetenv("XDG_CACHE_HOME");
    for (int round = 0; round < 2; round++) {
        noria_spill *spill = open_spill(NULL);
        put(spill, 1);
        noria_spill_close(spill);
        assert_int_equal(rmdir(round ? "noria" : ".cache/noria"), 0);
        setenv("XDG_CACHE_HOME", *state, 1);
    }
}

static void test_a_folder_that_cannot_serve_is_named_and_tried_again(void **state) {
    (void)state;
    noria_spill *spill = open_spill("place");
    noria_error err;
    disk_write_text("place", "a file");
    assert_int_equal(noria_spill_write(spill, 0, 1, buffer, &err), NORIA_E_SPILL);
    assert_says(err, "/place: Not a directory; set spill_dir");
    assert_int_equal(unlink("place"), 0);
    faults_set_quirks(QUIRK_TMPFS);
    assert_int_equal(noria_spill_write(spill, 0, 1, buffer, &err), NORIA_E_SPILL);
    assert_says(err, "/place is in RAM (tmpfs)");
    faults_set_quirks(0);
    assert_holds(spill, put(spill, 1), 1);
    noria_spill_close(spill);
}

static void test_a_full_disk_or_a_size_limit_is_an_error_that_loses_nothing(void **state) {
    (void)state;
    noria_spill *spill = open_spill(".");
    uint64_t kept = put(spill, 1);
    noria_error err;
    faults_fail(FAULT_WRITE, 1, true);
    assert_int_equal(noria_spill_write(spill, EXTENT, EXTENT, buffer, &err), NORIA_E_SPILL);
    assert_int_equal(err.native_code, ENOSPC);
    assert_says(err, "free some space");
    faults_stop();

    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){EXTENT, usual.rlim_max});
    noria_status status = noria_spill_write(spill, EXTENT, EXTENT, buffer, &err);
    setrlimit(RLIMIT_FSIZE, &usual);
    assert_int_equal(status, NORIA_E_SPILL);
    assert_says(err, "ulimit -f");
    assert_int_equal(noria_spill_alloc(spill, UINT64_MAX, &(uint64_t){0}, NULL), NORIA_E_SPILL);
    assert_holds(spill, kept, 1);
    noria_spill_close(spill);
}

/* Frees enough, and none of it written, for the next trim to act. */
static noria_status make_trim_due(noria_spill *spill) {
    uint64_t offset = 0;
    NORIA_TRY(noria_spill_alloc(spill, 32 * NORIA_MIB, &offset, NULL));
    noria_spill_free(spill, offset, 32 * NORIA_MIB);
    return NORIA_OK;
}

static void test_trimming_gives_back_the_space_of_freed_extents_alone(void **state) {
    (void)state;
    noria_spill *spill = open_spill(".");
    uint64_t offsets[6];
    for (uint64_t i = 0; i < 6; i++) offsets[i] = put(spill, i);
    for (uint64_t i = 0; i < 6; i++)
        if (i % 3 != 1) noria_spill_free(spill, offsets[i], EXTENT - 5);
    noria_spill_trim(spill);
    assert_true(disk_use() >= 6 * EXTENT);
    assert_ok(make_trim_due(spill));
    noria_spill_trim(spill);
    assert_true(disk_use() < 3 * EXTENT);
    assert_holds(spill, offsets[1], 1);
    assert_holds(spill, offsets[4], 4);

    /* A full disk does not wait for a trim to be worth its time. */
    noria_spill_free(spill, offsets[4], EXTENT - 5);
    faults_fail(FAULT_WRITE, 1, false);
    assert_int_equal(put(spill, 7), offsets[0]);
    assert_true(disk_use() < 3 * EXTENT);
    noria_spill_close(spill);
}

static void test_a_mapping_is_private_and_outlives_the_spill_file(void **state) {
    (void)state;
    noria_spill *spill = open_spill(".");
    uint64_t freed = put(spill, 1);
    uint64_t offset = put(spill, 2);
    char *data = NULL;
    assert_ok(noria_spill_map(spill, offset, EXTENT, (void **)&data, NULL));
    data[0]++;
    assert_holds(spill, offset, 2);
    noria_spill_free(spill, freed, EXTENT);
    noria_spill_close(spill);
    assert_true(disk_matches(data + 1, 1, EXTENT - 1, 2));
    noria_unmap(data, EXTENT);
}

static uint64_t next_random(uint64_t *seed) {
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return *seed >> 33;
}

static void test_each_extent_goes_to_the_lowest_place_that_is_free(void **state) {
    (void)state;
    static char taken[4096]; /* by page */
    static const char none[16];
    uint64_t first[200];
    uint64_t pages[200] = {0};
    noria_spill *spill = open_spill(".");
    uint64_t seed = 1;
    for (int step = 0; step < 20000; step++) {
        uint64_t i = next_random(&seed) % 200;
        if (pages[i]) {
            noria_spill_free(spill, first[i] * NORIA_PAGE, pages[i] * NORIA_PAGE - 1);
            memset(taken + first[i], 0, pages[i]);
            pages[i] = 0;
            continue;
        }
        pages[i] = 1 + next_random(&seed) % 16;
        first[i] = (uint64_t)((char *)memmem(taken, sizeof taken, none, pages[i]) - taken);
        uint64_t offset = 0;
        assert_ok(noria_spill_alloc(spill, pages[i] * NORIA_PAGE - 1, &offset, NULL));
        assert_int_equal(offset, first[i] * NORIA_PAGE);
        memset(taken + first[i], 1, pages[i]);
    }
    noria_spill_close(spill);
}

/* Returns NULL if all went well. */
static void *churn(void *spill) {
    _Alignas(4096) char page[4096];
    for (uint64_t round = 0; round < 30; round++) {
        uint64_t seed = (uintptr_t)page / 4096 + round;
        uint64_t offset = 0;
        disk_pattern(page, 0, sizeof page, seed);
        if (noria_spill_alloc(spill, sizeof page, &offset, NULL) ||
            noria_spill_write(spill, offset, sizeof page, page, NULL) || make_trim_due(spill))
            return spill;
        noria_spill_trim(spill);
        if (noria_spill_read(spill, offset, sizeof page, page, NULL) ||
            !disk_matches(page, 0, sizeof page, seed))
            return spill;
        noria_spill_free(spill, offset, sizeof page);
    }
    return NULL;
}

static void test_threads_that_write_free_and_trim_keep_their_own_bytes(void **state) {
    (void)state;
    noria_spill *spill = open_spill(".");
    pthread_t threads[4];
    for (size_t i = 0; i < 4; i++) pthread_create(&threads[i], NULL, churn, spill);
    for (size_t i = 0; i < 4; i++) {
        void *failed = NULL;
        pthread_join(threads[i], &failed);
        assert_null(failed);
    }
    noria_spill_close(spill);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FAULTS_TEST(test_the_file_is_private_nameless_uncached_and_made_at_first_use),
        FAULTS_TEST(test_the_default_folder_is_in_the_users_cache),
        FAULTS_TEST(test_a_folder_that_cannot_serve_is_named_and_tried_again),
        FAULTS_TEST(test_a_full_disk_or_a_size_limit_is_an_error_that_loses_nothing),
        FAULTS_TEST(test_trimming_gives_back_the_space_of_freed_extents_alone),
        FAULTS_TEST(test_a_mapping_is_private_and_outlives_the_spill_file),
        FAULTS_TEST(test_each_extent_goes_to_the_lowest_place_that_is_free),
        FAULTS_TEST(test_threads_that_write_free_and_trim_keep_their_own_bytes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
