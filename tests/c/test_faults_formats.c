/* Opening a checkpoint while the Nth allocation, read or open fails, for every N. */
#include <jansson.h>
#include <stdlib.h>

#include "faults/fixture.h"
#include "noria.h"

#define LONG_NAME "model.layers.0.a_name_long_enough_to_make_the_parser_grow_its_buffer_twice"

/* Through the program's own imports, where the faults are. */
static void *jansson_malloc(size_t bytes) { return malloc(bytes); }
static void jansson_free(void *block) { free(block); }

static void sweep(fault_kind kind, bool lasting) {
    for (uint64_t nth = 1;; nth++) {
        faults_held before = faults_count_held();
        noria_checkpoint *checkpoint = NULL;
        noria_error err;
        faults_fail(kind, nth, lasting);
        noria_status status = noria_checkpoint_open(".", &checkpoint, &err);
        bool fired = faults_fired();
        faults_stop();

        if (status == NORIA_OK) {
            size_t index;
            assert_int_equal(noria_checkpoint_count(checkpoint), 2);
            assert_ok(noria_checkpoint_find(checkpoint, LONG_NAME, &index, NULL));
        } else if (!fired || status != (kind == FAULT_ALLOC ? NORIA_E_NOMEM : NORIA_E_SOURCE)) {
            fail_msg("call %d: %s", (int)nth, err.message);
        }
        noria_checkpoint_close(checkpoint);
        assert_nothing_leaked(before);
        if (fired) continue;
        assert_true(nth > 1);
        return;
    }
}

static void test_a_failure_while_opening_is_an_error_and_leaks_nothing(void **state) {
    (void)state;
    json_set_alloc_funcs(jansson_malloc, jansson_free);
    checkpoints_write("1",
                      "{'__metadata__':{'format':'pt'},"
                      "'" LONG_NAME "':{'dtype':'U8','shape':[2,2],'data_offsets':[0,4]}}",
                      4);
    checkpoints_write("2", "{'b':{'dtype':'F32','shape':[],'data_offsets':[0,4]}}", 4);
    checkpoints_write_text("model.safetensors.index.json",
                           "{'metadata':{'total_size':8},"
                           "'weight_map':{'" LONG_NAME "':'1','b':'2'}}");
    static const fault_kind kinds[] = {FAULT_ALLOC, FAULT_READ, FAULT_OPEN};
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
        sweep(kinds[i], false);
        sweep(kinds[i], true);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FAULTS_TEST(test_a_failure_while_opening_is_an_error_and_leaks_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
