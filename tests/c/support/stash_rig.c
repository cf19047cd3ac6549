/* A stash on one kind of device, with parcels whose bytes and releases can be checked. */
#include "support/stash_rig.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

/* ---- Two devices that need no driver ---- */

static void *must_alloc(uint64_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) abort();
    return memory;
}

static void no_work(stash_rig *rig) { (void)rig; }

static void cpu_open(stash_rig *rig, noria_device *out) {
    (void)rig;
    assert_int_equal(noria_device_open_cpu(out, NULL), NORIA_OK);
}

static void *cpu_alloc(stash_rig *rig, uint64_t bytes) {
    (void)rig;
    return must_alloc(bytes);
}

static void cpu_free(stash_rig *rig, void *buffer, uint64_t bytes) {
    (void)rig, (void)bytes;
    free(buffer);
}

static void cpu_launch(stash_rig *rig, const noria_parcel *parcel, bool writes,
                       void (*run)(void *, uint64_t, uint64_t), uint64_t tag) {
    (void)rig, (void)writes;
    run((char *)parcel->buffer + parcel->offset, parcel->bytes, tag);
}

const stash_rig_device stash_rig_cpu = {cpu_open,   no_work, cpu_alloc, cpu_free,
                                        cpu_launch, no_work, true};

typedef struct {
    char *memory;
} handle;

static noria_status opaque_upload(void *self, void *buffer, uint64_t offset, const void *src,
                                  uint64_t bytes, noria_error *err) {
    (void)self, (void)err;
    memcpy(((handle *)buffer)->memory + offset, src, bytes);
    return NORIA_OK;
}

static noria_status opaque_download(void *self, void *dst, void *buffer, uint64_t offset,
                                    uint64_t bytes, noria_error *err) {
    (void)self, (void)err;
    memcpy(dst, ((handle *)buffer)->memory + offset, bytes);
    return NORIA_OK;
}

static noria_status opaque_synchronize(void *self, noria_error *err) {
    (void)self, (void)err;
    return NORIA_OK;
}

static void opaque_open(stash_rig *rig, noria_device *out) {
    (void)rig;
    static const noria_device_ops ops = {.size = sizeof ops,
                                         .upload = opaque_upload,
                                         .download = opaque_download,
                                         .synchronize = opaque_synchronize};
    *out = (noria_device){.size = sizeof *out, .ops = &ops, .flags = NORIA_DEVICE_OPAQUE};
}

static void *opaque_alloc(stash_rig *rig, uint64_t bytes) {
    (void)rig;
    handle *made = must_alloc(sizeof *made);
    made->memory = must_alloc(bytes);
    return made;
}

static void opaque_free(stash_rig *rig, void *buffer, uint64_t bytes) {
    (void)rig, (void)bytes;
    free(((handle *)buffer)->memory);
    free(buffer);
}

static void opaque_launch(stash_rig *rig, const noria_parcel *parcel, bool writes,
                          void (*run)(void *, uint64_t, uint64_t), uint64_t tag) {
    (void)rig, (void)writes;
    run(((handle *)parcel->buffer)->memory + parcel->offset, parcel->bytes, tag);
}

const stash_rig_device stash_rig_opaque = {opaque_open,   no_work, opaque_alloc, opaque_free,
                                           opaque_launch, no_work, false};

/* ---- Parcels ---- */

typedef struct {
    stash_rig *rig;
    noria_parcel parcel;
} loan;

static atomic_bool mismatched;

static uint8_t byte_of(uint64_t key, uint64_t i) { return (uint8_t)(key * 37 + i * 7 + i / 251); }

static void fill(void *memory, uint64_t bytes, uint64_t key) {
    for (uint64_t i = 0; i < bytes; i++) ((uint8_t *)memory)[i] = byte_of(key, i);
}

static void compare(void *memory, uint64_t bytes, uint64_t key) {
    for (uint64_t i = 0; i < bytes; i++)
        if (((uint8_t *)memory)[i] != byte_of(key, i)) mismatched = true;
}

static void poison(void *memory, uint64_t bytes, uint64_t tag) { memset(memory, (int)tag, bytes); }

/* As a caching allocator would, this lets the next kernel use the memory at once. */
static void release(void *context) {
    loan *lent = context;
    stash_rig *rig = lent->rig;
    rig->device->launch(rig, &lent->parcel, true, poison, 0xDD);
    rig->device->free(rig, lent->parcel.buffer, lent->parcel.offset + lent->parcel.bytes);
    rig->live_parcels--;
    free(lent);
}

static noria_parcel lend(stash_rig *rig, uint64_t offset, uint64_t bytes) {
    loan *lent = must_alloc(sizeof *lent);
    *lent = (loan){rig, {rig->device->alloc(rig, offset + bytes), offset, bytes, release, lent}};
    rig->live_parcels++;
    return lent->parcel;
}

static noria_status allocate(void *context, uint64_t bytes, void *stream, noria_parcel *out,
                             noria_error *err) {
    (void)stream, (void)err;
    stash_rig *rig = context;
    if (rig->refuse_allocation) return NORIA_E_NOMEM;
    *out = lend(rig, 256, bytes);
    rig->device->launch(rig, out, true, poison, 0xCC); /* its last owner's work, still queued */
    return NORIA_OK;
}

noria_parcel stash_rig_parcel(stash_rig *rig, uint64_t key, uint64_t bytes) {
    noria_parcel parcel = lend(rig, key * 1237 % 5000, bytes);
    rig->device->launch(rig, &parcel, true, fill, key);
    return parcel;
}

bool stash_rig_matches(stash_rig *rig, const noria_parcel *parcel, uint64_t key, uint64_t bytes) {
    rig->device->launch(rig, parcel, false, compare, key);
    rig->device->wait(rig);
    return parcel->bytes == bytes && !atomic_exchange(&mismatched, false);
}

/* ---- The rig ---- */

int stash_rig_set_up(void **state) {
    stash_rig *rig = must_alloc(sizeof *rig);
    *rig = (stash_rig){.device = *state, .folder = "stash-XXXXXX"};
    *state = rig;
    return mkdtemp(rig->folder) ? 0 : -1;
}

int stash_rig_tear_down(void **state) {
    stash_rig *rig = *state;
    noria_stash_close(rig->stash);
    rig->device->close(rig);
    int live_parcels = rig->live_parcels, folder_left = rmdir(rig->folder);
    free(rig);
    assert_int_equal(folder_left, 0);
    assert_int_equal(live_parcels, 0);
    return 0;
}

noria_status stash_rig_try_open(stash_rig *rig, noria_stash_config config, noria_error *err) {
    NORIA_INIT(noria_device, device);
    rig->device->open(rig, &device);
    config.size = sizeof config;
    config.device = &device;
    config.allocate = allocate;
    config.allocate_context = rig;
    if (!config.spill_dir) config.spill_dir = rig->folder;
    return noria_stash_open(&config, &rig->stash, err);
}

static void require_ok(noria_status status, const noria_error *err) {
    if (status != NORIA_OK) fail_msg("status %d: %s", status, err->message);
}

void stash_rig_open(stash_rig *rig, uint64_t ram_bytes) {
    noria_error err = {0};
    noria_stash_config config = {.ram_bytes = ram_bytes, .pinned_bytes = ram_bytes};
    require_ok(stash_rig_try_open(rig, config, &err), &err);
}

noria_status stash_rig_try_park(stash_rig *rig, uint64_t key, uint64_t bytes,
                                noria_stash_options options, noria_error *err) {
    options.size = sizeof options;
    options.stream = rig->stream;
    noria_parcel parcel = stash_rig_parcel(rig, key, bytes);
    noria_status status = noria_stash_park(rig->stash, key, &parcel, &options, err);
    if (status != NORIA_OK) parcel.release(parcel.context);
    return status;
}

noria_status stash_rig_try_take(stash_rig *rig, uint64_t key, uint64_t bytes,
                                noria_stash_options options, noria_error *err) {
    options.size = sizeof options;
    options.stream = rig->stream;
    noria_parcel parcel;
    noria_status status = noria_stash_take(rig->stash, key, &options, &parcel, err);
    if (status != NORIA_OK) return status;
    bool same = stash_rig_matches(rig, &parcel, key, bytes);
    parcel.release(parcel.context);
    return same ? NORIA_OK : NORIA_E_SOURCE;
}

void stash_rig_park(stash_rig *rig, uint64_t key, uint64_t bytes, uint32_t flags) {
    noria_error err = {0};
    noria_stash_options options = {.flags = flags};
    require_ok(stash_rig_try_park(rig, key, bytes, options, &err), &err);
}

void stash_rig_take(stash_rig *rig, uint64_t key, uint64_t bytes) {
    noria_error err = {.message = "the bytes differ"};
    require_ok(stash_rig_try_take(rig, key, bytes, (noria_stash_options){0}, &err), &err);
}

noria_stash_stats stash_rig_settled(stash_rig *rig) {
    noria_error err = {0};
    NORIA_INIT(noria_stash_stats, stats);
    require_ok(noria_stash_drain(rig->stash, 60000, &err), &err);
    require_ok(noria_stash_stats_get(rig->stash, &stats, &err), &err);
    assert_true(stats.peak_ram_bytes <= stats.ram_budget_bytes);
    return stats;
}
