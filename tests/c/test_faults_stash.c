/* Fails the Nth allocation, read, write, open and device call in two training steps' parking. */
#include <stdatomic.h>

#include "faults/fixture.h"
#include "faults/sweep.h"
#include "noria.h"

#define BUDGET (64 * NORIA_KIB)
#define LARGEST (BUDGET + 5000)
#define KEYS 5

/* The application's memory, which the host reaches on every device of the sweep. */
static char parked[KEYS][LARGEST + 8];
static char returned[8 * KEYS][LARGEST];
static atomic_int lent_out, returned_count;

static uint64_t bytes_of(uint64_t key) { return key % KEYS == 2 ? LARGEST : 18000 + key; }

static void release(void *memory) {
    *(char *)memory ^= 1; /* a stash that still reads it gets wrong bytes */
    lent_out--;
}

static noria_status allocate(void *context, uint64_t bytes, void *stream, noria_parcel *out,
                             noria_error *err) {
    (void)context, (void)stream;
    if (faults_strike(FAULT_ALLOC)) return noria_fail_nomem(err);
    char *memory = returned[returned_count++ % (8 * KEYS)];
    *out = (noria_parcel){memory, 0, bytes, release, memory};
    lent_out++;
    return NORIA_OK;
}

static noria_status open_stash(device_kind kind, noria_stash **out, noria_error *err) {
    noria_device device;
    NORIA_TRY(devices_open(kind, &device, err));
    noria_stash_config config = {.size = sizeof config,
                                 .device = &device,
                                 .ram_bytes = BUDGET,
                                 .vram_bytes = BUDGET / 2,
                                 .pinned_bytes = BUDGET,
                                 .spill_dir = "spill",
                                 .allocate = allocate};
    return noria_stash_open(&config, out, err);
}

static noria_status park(noria_stash *stash, uint64_t key, uint32_t flags, noria_error *err) {
    char *memory = parked[key % KEYS];
    disk_pattern(memory + 8, 0, bytes_of(key), key);
    noria_parcel parcel = {memory, 8, bytes_of(key), release, memory + 8};
    noria_stash_options options = {.size = sizeof options, .flags = flags};
    NORIA_TRY(noria_stash_park(stash, key, &parcel, &options, err));
    lent_out++;
    return NORIA_OK;
}

static noria_status take(noria_stash *stash, uint64_t key, noria_error *err) {
    noria_parcel parcel;
    NORIA_TRY(noria_stash_take(stash, key, NULL, &parcel, err));
    bool right = parcel.bytes == bytes_of(key) &&
                 disk_matches((char *)parcel.buffer + parcel.offset, 0, parcel.bytes, key);
    if (parcel.release) parcel.release(parcel.context);
    sweep_require(right, "a parcel came back with wrong bytes");
    return NORIA_OK;
}

/* Activations, which come back in reverse; then gradients, of which one is left behind. */
static bool train(noria_stash **stash, device_kind device) {
    SURVIVE(open_stash(device, stash, err));
    for (uint64_t key = 0; key < KEYS; key++) SURVIVE(park(*stash, key, NORIA_STASH_STACKED, err));
    for (uint64_t key = KEYS; key-- > 0;) SURVIVE(take(*stash, key, err));
    SURVIVE(noria_stash_drain(*stash, 30000, err));
    for (uint64_t key = KEYS; key < 2 * KEYS; key++) SURVIVE(park(*stash, key, 0, err));
    for (uint64_t key = KEYS; key < 2 * KEYS - 1; key++) SURVIVE(take(*stash, key, err));
    return true;
}

static void script(device_kind device) {
    noria_stash *stash = NULL;
    lent_out = 0;
    (void)train(&stash, device);
    noria_stash_close(stash);
    sweep_require(lent_out == 0, "a parcel was not released exactly once");
}

static void test_any_call_can_fail_on_the_host(void **state) {
    (void)state;
    for (fault_kind kind = FAULT_ALLOC; kind < FAULT_DEVICE; kind++)
        sweep(script, ON_HOST, kind, 2);
}

static void test_any_call_can_fail_behind_a_device(void **state) {
    (void)state;
    for (fault_kind kind = FAULT_ALLOC; kind <= FAULT_DEVICE; kind++)
        sweep(script, ON_FAKE_CUDA, kind, 2);
    sweep(script, ON_SYNCHRONOUS_DEVICE, FAULT_DEVICE, 10);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FAULTS_TEST(test_any_call_can_fail_on_the_host),
        FAULTS_TEST(test_any_call_can_fail_behind_a_device),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
