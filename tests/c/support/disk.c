/* Files of known bytes, and what the page cache and the process hold of them. */
#include "support/disk.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "storage/guard.h"

static uint64_t word_at(uint64_t index, uint64_t seed) {
    uint64_t mixed = (index + 1 + (seed << 40)) * 0x9E3779B97F4A7C15U;
    return mixed ^ mixed >> 29;
}

void disk_pattern(void *dst, uint64_t offset, uint64_t bytes, uint64_t seed) {
    for (uint64_t done = 0; done < bytes;) {
        uint64_t word = word_at((offset + done) / 8, seed);
        uint64_t skipped = (offset + done) % 8;
        uint64_t taken = noria_min(8 - skipped, bytes - done);
        if (taken == 8)
            memcpy((char *)dst + done, &word, 8);
        else
            memcpy((char *)dst + done, (char *)&word + skipped, taken);
        done += taken;
    }
}

bool disk_matches(const void *data, uint64_t offset, uint64_t bytes, uint64_t seed) {
    char expected[4096];
    for (uint64_t done = 0; done < bytes; done += sizeof expected) {
        uint64_t piece = noria_min(bytes - done, sizeof expected);
        disk_pattern(expected, offset + done, piece, seed);
        if (memcmp((const char *)data + done, expected, piece) != 0) return false;
    }
    return true;
}

/* A page at a time, so that the cache holds single pages, any of which can be dropped. */
void disk_write(const char *path, uint64_t bytes, uint64_t seed) {
    int fd = open(path, O_WRONLY | O_CREAT, 0644);
    assert_true(fd >= 0);
    char page[4096];
    for (uint64_t done = 0; done < bytes; done += sizeof page) {
        uint64_t piece = noria_min(bytes - done, sizeof page);
        disk_pattern(page, done, piece, seed);
        assert_int_equal(write(fd, page, piece), piece);
    }
    close(fd);
}

void disk_write_text(const char *path, const char *text) {
    char folder[PATH_MAX];
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
        (void)snprintf(folder, sizeof folder, "%.*s", (int)(slash - path), path);
        (void)mkdir(folder, 0755);
    }
    checkpoints_write_bytes(path, text, strlen(text));
}

void disk_uncache(const char *path, uint64_t offset, uint64_t bytes) {
    int fd = open(path, O_RDONLY);
    assert_int_equal(fdatasync(fd), 0);
    assert_int_equal(posix_fadvise(fd, (off_t)offset, (off_t)bytes, POSIX_FADV_DONTNEED), 0);
    close(fd);
}

uint64_t disk_cached_bytes(const char *path) {
    int fd = open(path, O_RDONLY);
    uint64_t bytes = (uint64_t)lseek(fd, 0, SEEK_END);
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    char *mapped = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, fd, 0);
    uint64_t cached = 0;
    for (uint64_t at = 0; at < bytes; at += page) {
        unsigned char present = 0;
        assert_int_equal(mincore(mapped + at, 1, &present), 0);
        cached += present & 1 ? noria_min(page, bytes - at) : 0;
    }
    munmap(mapped, bytes);
    close(fd);
    return cached;
}

static void skip_because(const char *reason) {
    print_message("skipped: %s\n", reason);
    skip();
}

void disk_require_droppable_cache(void) {
    disk_write("probe", NORIA_PAGE, 0);
    disk_uncache("probe", 0, 0);
    bool dropped = disk_cached_bytes("probe") == 0;
    unlink("probe");
    if (!dropped) skip_because("this filesystem keeps its files in RAM");
}

void disk_require_leases(void) {
    disk_write("probe", 1, 0);
    int fd = open("probe", O_RDONLY);
    bool granted = noria_guard_can_hold(fd) && fcntl(fd, F_SETLEASE, F_RDLCK) == 0;
    close(fd);
    unlink("probe");
    if (!granted || sysconf(_SC_PAGESIZE) != NORIA_PAGE)
        skip_because("this filesystem has no leases that bind all writers, or pages are large");
}

void disk_skip_if_emulated(const char *lacking) {
    if (!getenv("NORIA_TEST_EMULATED")) return;
    print_message("skipped: the emulator has no %s\n", lacking);
    skip();
}

uint64_t disk_count_entries(const char *folder) {
    DIR *listing = opendir(folder);
    uint64_t count = 0;
    for (struct dirent *entry; listing && (entry = readdir(listing));)
        count += strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
    if (listing) closedir(listing);
    return count;
}

uint64_t disk_process_bytes(const char *key) {
    FILE *status = fopen("/proc/self/status", "r");
    char line[256];
    uint64_t kib = 0;
    while (status && fgets(line, sizeof line, status))
        if (strstr(line, key) == line) kib = strtoull(line + strlen(key), NULL, 10);
    if (status) (void)fclose(status);
    return kib * NORIA_KIB;
}
