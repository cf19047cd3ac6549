/* What every device must do, as cases that need only noria.h, so that Python can run them too. */
#include "conformance.h"

#include <pthread.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>

#define TEXT(line) #line
#define LINE(line) TEXT(line)
#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) return "conformance.c:" LINE(__LINE__) ": " #condition;                  \
    } while (0)
#define CHECK_OK(call) CHECK((call) == NORIA_OK)

enum { BYTES = 1 << 18, THREADS = 4 };

/* A device with a buffer, two host buffers of the same size, and two fences if it has any. */
typedef struct {
    const noria_device *device;
    const noria_device_ops *ops;
    void *self;
    void *buffer;
    unsigned char *sent, *back;
    void *fences[2];
} rig;

typedef const char *(*test_case)(rig *);

static void fill(unsigned char *memory, size_t bytes, size_t salt) {
    for (size_t i = 0; i < bytes; i++) memory[i] = (unsigned char)((i + salt * 17) % 251);
}

/* Waits for one stream alone, which on a synchronous device is not to wait at all. */
static bool finish(rig *r, void *stream) {
    return !r->ops->fence_create ||
           (r->ops->fence_record(r->self, r->fences[0], stream, NULL) == NORIA_OK &&
            r->ops->fence_wait(r->self, r->fences[0], NULL) == NORIA_OK);
}

static bool put(rig *r, uint64_t offset, const void *from, uint64_t bytes) {
    return r->ops->upload(r->self, r->buffer, offset, from, bytes, NULL) == NORIA_OK &&
           finish(r, r->device->upload_stream);
}

static bool get(rig *r, void *to, uint64_t offset, uint64_t bytes) {
    return r->ops->download(r->self, to, r->buffer, offset, bytes, NULL) == NORIA_OK &&
           finish(r, r->device->download_stream);
}

static bool round_trip(rig *r, size_t salt) {
    fill(r->sent, BYTES, salt);
    return put(r, 0, r->sent, BYTES) && get(r, r->back, 0, BYTES) &&
           memcmp(r->sent, r->back, BYTES) == 0;
}

static const char *prepare(rig *r) {
    CHECK(r->sent != MAP_FAILED);
    r->back = r->sent + BYTES;
    CHECK_OK(r->ops->alloc(r->self, BYTES, &r->buffer, NULL));
    for (int i = 0; i < 2 && r->ops->fence_create; i++)
        CHECK_OK(r->ops->fence_create(r->self, 1, &r->fences[i], NULL));
    return NULL;
}

static const char *on_a_rig(const noria_device *device, test_case run) {
    const size_t host_bytes = (size_t)2 * BYTES;
    rig r = {.device = device, .ops = device->ops, .self = device->self};
    r.sent = mmap(NULL, host_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const char *failure = prepare(&r);
    if (!failure) failure = run(&r);
    if (r.ops->synchronize(r.self, NULL) != NORIA_OK && !failure) failure = "synchronize failed";
    for (int i = 0; i < 2; i++)
        if (r.fences[i]) r.ops->fence_destroy(r.self, r.fences[i]);
    if (r.buffer) r.ops->free(r.self, r.buffer, BYTES);
    if (r.sent != MAP_FAILED) munmap(r.sent, host_bytes);
    return failure;
}

/* ---- The cases ------------------------------------------------------------------------------ */

static const char *entries_come_in_whole_sets(rig *r) {
    const noria_device_ops *ops = r->ops;
    bool fenced = ops->fence_create != NULL;
    CHECK(ops->size == sizeof *ops && ops->close && ops->memory);
    CHECK(!ops->pin == !ops->unpin);
    CHECK(fenced == !!ops->fence_destroy && fenced == !!ops->fence_record);
    CHECK(fenced == !!ops->fence_wait && fenced == !!ops->stream_wait);
    CHECK(fenced || (!ops->fence_elapsed && !ops->stream_check));
    CHECK(!fenced || r->device->upload_stream != r->device->download_stream);
    CHECK(r->device->granule_bytes % 256 == 0);
    return NULL;
}

static const char *buffers_are_aligned_and_apart(rig *r) {
    static const uint64_t sizes[] = {1, 255, 4097, BYTES - 1};
    enum { COUNT = sizeof sizes / sizeof *sizes };
    rig each[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        each[i] = *r;
        CHECK_OK(r->ops->alloc(r->self, sizes[i], &each[i].buffer, NULL));
        CHECK(r->device->flags & NORIA_DEVICE_OPAQUE || (uintptr_t)each[i].buffer % 256 == 0);
        fill(r->sent, sizes[i], i);
        CHECK(put(&each[i], 0, r->sent, sizes[i]));
    }
    for (size_t i = 0; i < COUNT; i++) {
        fill(r->sent, sizes[i], i);
        CHECK(get(&each[i], r->back, 0, sizes[i]));
        CHECK(memcmp(r->sent, r->back, sizes[i]) == 0);
        CHECK_OK(r->ops->synchronize(r->self, NULL));
        r->ops->free(r->self, each[i].buffer, sizes[i]);
    }
    return NULL;
}

static const char *odd_copies_move_their_bytes_and_no_others(rig *r) {
    static const size_t spans[][2] = {{1, 1}, {3, 4093}, {4095, 65539}, {BYTES - 7, 7}, {9, 0}};
    CHECK(round_trip(r, 0));
    for (size_t i = 0; i < sizeof spans / sizeof *spans; i++) {
        size_t offset = spans[i][0];
        size_t bytes = spans[i][1];
        fill(r->sent + offset, bytes, i + 1);
        CHECK(put(r, offset, r->sent + offset, bytes) && get(r, r->back, 0, BYTES));
        CHECK(memcmp(r->sent, r->back, BYTES) == 0);
        memset(r->back, 0xFF, BYTES);
        CHECK(get(r, r->back + 5, offset, bytes));
        CHECK(memcmp(r->sent + offset, r->back + 5, bytes) == 0);
        CHECK(r->back[4] == 0xFF && r->back[5 + bytes] == 0xFF);
    }
    return NULL;
}

static const char *free_memory_is_part_of_the_total(rig *r) {
    uint64_t free_bytes = 0;
    uint64_t total_bytes = 0;
    CHECK_OK(r->ops->memory(r->self, &free_bytes, &total_bytes, NULL));
    CHECK(0 < free_bytes && free_bytes <= total_bytes);
    return NULL;
}

static const char *a_refused_allocation_harms_nothing(rig *r) {
    void *untouched = r;
    noria_error err = {0};
    CHECK(r->ops->alloc(r->self, (uint64_t)1 << 58, &untouched, &err) == NORIA_E_NOMEM);
    CHECK(err.status == NORIA_E_NOMEM && err.message[0] && !strchr(err.message, '\n'));
    CHECK(untouched == r && round_trip(r, 1));
    return NULL;
}

static const char *memory_can_be_pinned_again_and_again(rig *r) {
    for (size_t i = 0; i < 3; i++) {
        noria_status pinned = NORIA_E_NOMEM;
        if (r->ops->pin) pinned = r->ops->pin(r->self, r->sent, (uint64_t)2 * BYTES, NULL);
        CHECK(pinned == NORIA_OK || pinned == NORIA_E_NOMEM);
        CHECK(round_trip(r, i));
        if (pinned == NORIA_OK) r->ops->unpin(r->self, r->sent);
    }
    return NULL;
}

static const char *synchronize_waits_for_every_stream(rig *r) {
    fill(r->sent, BYTES, 2);
    CHECK_OK(r->ops->upload(r->self, r->buffer, 0, r->sent, BYTES, NULL));
    CHECK_OK(r->ops->synchronize(r->self, NULL));
    CHECK_OK(r->ops->download(r->self, r->back, r->buffer, 0, BYTES, NULL));
    CHECK_OK(r->ops->synchronize(r->self, NULL));
    CHECK(memcmp(r->sent, r->back, BYTES) == 0);
    return NULL;
}

static bool order(rig *r, void *first, void *then) {
    return !r->ops->fence_create ||
           (r->ops->fence_record(r->self, r->fences[0], first, NULL) == NORIA_OK &&
            r->ops->stream_wait(r->self, then, r->fences[0], NULL) == NORIA_OK);
}

/* One slot and one fence serve every piece, by way of the default stream, with no host wait. */
static const char *a_reused_fence_orders_streams_both_ways(rig *r) {
    enum { PIECE = BYTES / 16 };
    fill(r->sent, BYTES, 3);
    if (r->ops->stream_check) CHECK_OK(r->ops->stream_check(r->self, NULL, NULL));
    for (size_t at = 0; at < BYTES; at += PIECE) {
        CHECK_OK(r->ops->upload(r->self, r->buffer, 0, r->sent + at, PIECE, NULL));
        CHECK(order(r, r->device->upload_stream, NULL));
        CHECK(order(r, NULL, r->device->download_stream));
        CHECK_OK(r->ops->download(r->self, r->back + at, r->buffer, 0, PIECE, NULL));
        CHECK(order(r, r->device->download_stream, r->device->upload_stream));
    }
    CHECK(finish(r, r->device->download_stream));
    CHECK(memcmp(r->sent, r->back, BYTES) == 0);
    return NULL;
}

static const char *timed_fences_measure_a_copy(rig *r) {
    if (!r->ops->fence_elapsed) return NULL;
    uint64_t ns = 0;
    CHECK_OK(r->ops->fence_record(r->self, r->fences[1], r->device->upload_stream, NULL));
    CHECK(put(r, 0, r->sent, BYTES));
    CHECK_OK(r->ops->fence_elapsed(r->self, r->fences[1], r->fences[0], &ns, NULL));
    CHECK(ns > 0);
    return NULL;
}

static const char *round_trips(rig *r) {
    for (size_t i = 0; i < 4; i++) CHECK(round_trip(r, (uintptr_t)r % 1009 + i));
    return NULL;
}

static void *callers_thread(void *device) { return (void *)on_a_rig(device, round_trips); }

static void *worker_thread(void *argument) {
    const noria_device *device = argument;
    if (device->ops->thread_start) device->ops->thread_start(device->self);
    return callers_thread(argument);
}

static const char *any_threads_may_call_at_once(rig *r) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, i % 2 ? callers_thread : worker_thread,
                             (void *)r->device) == 0);
    const char *first = NULL;
    for (int i = 0; i < THREADS; i++) {
        void *failure;
        pthread_join(threads[i], &failure);
        if (!first) first = failure;
    }
    return first;
}

#define CASE(function)                                                                             \
    { #function, function }
static const struct {
    const char *name;
    test_case run;
} cases[] = {
    CASE(entries_come_in_whole_sets),
    CASE(buffers_are_aligned_and_apart),
    CASE(odd_copies_move_their_bytes_and_no_others),
    CASE(free_memory_is_part_of_the_total),
    CASE(a_refused_allocation_harms_nothing),
    CASE(memory_can_be_pinned_again_and_again),
    CASE(synchronize_waits_for_every_stream),
    CASE(a_reused_fence_orders_streams_both_ways),
    CASE(timed_fences_measure_a_copy),
    CASE(any_threads_may_call_at_once),
    {NULL, NULL},
};

const char *conformance_name(int index) { return cases[index].name; }

const char *conformance_run(int index, const noria_device *device) {
    return on_a_rig(device, cases[index].run);
}
