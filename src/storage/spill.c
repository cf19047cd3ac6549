/* The spill file: private, nameless, made at first use and gone with the process. */
#include "storage/spill.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "storage/io.h"
#include "storage/spans.h"

#define LARGEST_FILE ((uint64_t)1 << 62)

/* Punching a hole took 7 ms on a filesystem that discards at once, so less is not worth it. */
#define LEAST_TRIM_BYTES (32 * NORIA_MIB)

/* Free space. No two gaps touch. */
typedef struct {
    noria_span span;
    bool on_disk; /* some of it may still take disk space */
} gap;

struct noria_spill {
    pthread_mutex_t lock; /* guards the next three; never held across a system call */
    noria_spans gaps;
    uint64_t end;
    uint64_t untrimmed_bytes; /* freed since the last trim */

    pthread_mutex_t making; /* held to make the file, and to trim it */
    atomic_bool made;
    atomic_bool mapped;
    noria_io io;
    char dir[PATH_MAX];
};

/* Absolute, because the process may change its folder before the first write. */
static bool choose_folder(const char *dir, char out[PATH_MAX]) {
    const char *cache = secure_getenv("XDG_CACHE_HOME");
    const char *home = secure_getenv("HOME");
    char here[PATH_MAX];
    int length;
    if (dir && dir[0] != '/' && getcwd(here, sizeof here))
        length = snprintf(out, PATH_MAX, "%s/%s", here, dir);
    else if (dir)
        length = snprintf(out, PATH_MAX, "%s", dir);
    else if (cache && cache[0] == '/')
        length = snprintf(out, PATH_MAX, "%s/noria", cache);
    else if (home && home[0] == '/' && home[1])
        length = snprintf(out, PATH_MAX, "%s/.cache/noria", home);
    else
        length = snprintf(out, PATH_MAX, "/var/tmp");
    return length < PATH_MAX;
}

noria_status noria_spill_open(const char *dir, noria_spill **out, noria_error *err) {
    noria_spill *spill = calloc(1, sizeof *spill);
    if (!spill) return noria_fail_nomem(err);
    if (!choose_folder(dir, spill->dir)) {
        free(spill);
        return noria_fail(err, NORIA_E_INVALID,
                          "the spill folder's path is too long; set spill_dir to a shorter one");
    }
    pthread_mutex_init(&spill->lock, NULL);
    pthread_mutex_init(&spill->making, NULL);
    *out = spill;
    return NORIA_OK;
}

void noria_spill_close(noria_spill *spill) {
    if (!spill) return;
    /* A mapping keeps the whole file alive. */
    if (atomic_load(&spill->mapped)) noria_spill_trim(spill);
    if (atomic_load(&spill->made)) noria_io_close(&spill->io);
    for (noria_span *span; (span = spill->gaps.root); free(span))
        noria_spans_remove(&spill->gaps, span);
    pthread_mutex_destroy(&spill->making);
    pthread_mutex_destroy(&spill->lock);
    free(spill);
}

/* ---- Extents -------------------------------------------------------------------------------- */

/* The lowest gap that fits, else the last gap if the file can grow from it. */
static noria_span *choose_gap(const noria_spill *spill, uint64_t bytes) {
    noria_span *span = noria_spans_fit(&spill->gaps, bytes);
    return span || spill->end == 0 ? span : noria_spans_after(&spill->gaps, spill->end - 1);
}

noria_status noria_spill_alloc(noria_spill *spill, uint64_t bytes, uint64_t *offset,
                               noria_error *err) {
    pthread_mutex_lock(&spill->lock);
    if (bytes > LARGEST_FILE - spill->end) {
        pthread_mutex_unlock(&spill->lock);
        return noria_fail(err, NORIA_E_SPILL, "no file in %s can hold %s more; spill less",
                          spill->dir, noria_size_text(bytes).text);
    }
    bytes = noria_round_up(bytes, NORIA_PAGE);
    noria_span *span = choose_gap(spill, bytes);
    *offset = span ? span->start : spill->end;
    spill->end = noria_max(spill->end, *offset + bytes);
    if (span) noria_spans_remove(&spill->gaps, span);
    if (span && span->bytes > bytes) {
        span->start += bytes;
        span->bytes -= bytes;
        noria_spans_insert(&spill->gaps, span);
    } else {
        free(span);
    }
    pthread_mutex_unlock(&spill->lock);
    return NORIA_OK;
}

static void add_gap(noria_spill *spill, gap *added) {
    noria_span *span = &added->span;
    noria_span *next;
    while ((next = noria_spans_after(&spill->gaps, noria_less(span->start, 1))) &&
           next->start <= noria_span_end(span)) {
        noria_spans_remove(&spill->gaps, next);
        span->start = noria_min(span->start, next->start);
        span->bytes += next->bytes;
        added->on_disk |= ((gap *)next)->on_disk;
        free(next);
    }
    noria_spans_insert(&spill->gaps, span);
}

/* With no memory to note the gap in, the extent is merely not used again. */
void noria_spill_free(noria_spill *spill, uint64_t offset, uint64_t bytes) {
    gap *freed = bytes ? malloc(sizeof *freed) : NULL;
    if (!freed) return;
    *freed = (gap){{.start = offset, .bytes = noria_round_up(bytes, NORIA_PAGE)}, .on_disk = true};
    pthread_mutex_lock(&spill->lock);
    spill->untrimmed_bytes += bytes;
    add_gap(spill, freed);
    pthread_mutex_unlock(&spill->lock);
}

static void trim(noria_spill *spill, uint64_t least_bytes) {
    if (!atomic_load(&spill->made)) return;
    pthread_mutex_lock(&spill->making);
    pthread_mutex_lock(&spill->lock);
    bool due = spill->untrimmed_bytes >= least_bytes;
    noria_span *span = due ? noria_spans_after(&spill->gaps, 0) : NULL;
    if (due) spill->untrimmed_bytes = 0;
    while (span) {
        uint64_t end = noria_span_end(span);
        if (((gap *)span)->on_disk) {
            /* Out of the set meanwhile, so that nobody writes there. */
            noria_spans_remove(&spill->gaps, span);
            pthread_mutex_unlock(&spill->lock);
            (void)fallocate(spill->io.buffered, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                            (off_t)span->start, (off_t)span->bytes);
            ((gap *)span)->on_disk = false;
            pthread_mutex_lock(&spill->lock);
            add_gap(spill, (gap *)span);
            end = noria_span_end(span);
        }
        span = noria_spans_after(&spill->gaps, end);
    }
    pthread_mutex_unlock(&spill->lock);
    pthread_mutex_unlock(&spill->making);
}

void noria_spill_trim(noria_spill *spill) { trim(spill, LEAST_TRIM_BYTES); }

/* ---- The file ------------------------------------------------------------------------------- */

static bool is_full(int code) { return code == ENOSPC || code == EDQUOT; }

static noria_status failed(const noria_spill *spill, const char *action, int code,
                           noria_error *err) {
    if (code == NORIA_IO_ENDED) code = EIO;
    const char *fix = "set spill_dir to a writable folder on a local disk";
    if (is_full(code))
        fix = "free some space there, set spill_dir to another disk, or raise the ram budget";
    if (code == EMFILE || code == ENFILE) fix = "raise the limit on open files (ulimit -n)";
    return noria_fail_native(err, NORIA_E_SPILL, code, "cannot %s the spill file in %s: %s; %s",
                             action, spill->dir, noria_errno_text(code).text, fix);
}

static void make_folders(const char *dir) {
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s", dir);
    for (char *slash = path; *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        (void)mkdir(path, 0700);
        *slash = '/';
    }
    (void)mkdir(path, 0700);
}

static int open_nameless(const char *dir) {
    /* O_EXCL: nobody can give it a name later. */
    int fd = open(dir, O_TMPFILE | O_RDWR | O_EXCL | O_CLOEXEC, 0600);
    if (fd >= 0 || (errno != EOPNOTSUPP && errno != EISDIR && errno != ENOENT)) return fd;
    char path[PATH_MAX + 16];
    (void)snprintf(path, sizeof path, "%s/.noria-XXXXXX", dir);
    fd = mkostemp(path, O_CLOEXEC);
    if (fd >= 0) (void)unlink(path);
    return fd;
}

static noria_status make_file(noria_spill *spill, noria_error *err) {
    make_folders(spill->dir);
    int fd = open_nameless(spill->dir);
    if (fd < 0) return failed(spill, "create", errno, err);
    struct statfs filesystem;
    if (fstatfs(fd, &filesystem) == 0 &&
        (filesystem.f_type == TMPFS_MAGIC || filesystem.f_type == RAMFS_MAGIC)) {
        close(fd);
        return noria_fail(err, NORIA_E_SPILL,
                          "the spill folder %s is in RAM (tmpfs), so spilling would free nothing; "
                          "set spill_dir to a folder on a disk",
                          spill->dir);
    }
    noria_io_open(&spill->io, fd, O_RDWR, NULL);
    atomic_store(&spill->made, true);
    return NORIA_OK;
}

/* A failure is not remembered: the user may have mended the cause by the next write. */
static noria_status require_file(noria_spill *spill, noria_error *err) {
    if (atomic_load(&spill->made)) return NORIA_OK;
    pthread_mutex_lock(&spill->making);
    noria_status status = atomic_load(&spill->made) ? NORIA_OK : make_file(spill, err);
    pthread_mutex_unlock(&spill->making);
    return status;
}

noria_status noria_spill_write(noria_spill *spill, uint64_t offset, uint64_t bytes, const void *src,
                               noria_error *err) {
    NORIA_TRY(require_file(spill, err));
    bytes = noria_round_up(bytes, NORIA_PAGE);
    /* The kernel's own answer would be SIGXFSZ, which kills. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && offset + bytes > limit.rlim_cur)
        return noria_fail_native(err, NORIA_E_SPILL, EFBIG,
                                 "the spill file in %s would pass the limit on file size; raise it "
                                 "(ulimit -f), or raise the ram budget",
                                 spill->dir);
    int code = noria_io_write(&spill->io, offset, bytes, src);
    if (is_full(code)) {
        trim(spill, 1);
        code = noria_io_write(&spill->io, offset, bytes, src);
    }
    return code == 0 ? NORIA_OK : failed(spill, "write", code, err);
}

noria_status noria_spill_read(noria_spill *spill, uint64_t offset, uint64_t bytes, void *dst,
                              noria_error *err) {
    int code = atomic_load(&spill->made)
                   ? noria_io_read(&spill->io, offset, noria_round_up(bytes, NORIA_PAGE), dst)
                   : NORIA_IO_ENDED;
    return code == 0 ? NORIA_OK : failed(spill, "read", code, err);
}

noria_status noria_spill_map(noria_spill *spill, uint64_t offset, uint64_t bytes, void **data,
                             noria_error *err) {
    int code =
        atomic_load(&spill->made) ? noria_io_map(&spill->io, offset, bytes, data) : NORIA_IO_ENDED;
    if (code != 0) return failed(spill, "map", code, err);
    atomic_store(&spill->mapped, true);
    return NORIA_OK;
}
