/* Small safetensors checkpoints, written into a folder that is the test's working directory. */
#ifndef NORIA_TEST_CHECKPOINTS_H
#define NORIA_TEST_CHECKPOINTS_H

#include <stddef.h>
#include <stdint.h>

/* cmocka setup and teardown: enter an empty folder; leave and delete it. */
int checkpoints_enter(void **state);
int checkpoints_leave(void **state);
#define CHECKPOINT_TEST(test)                                                                      \
    cmocka_unit_test_setup_teardown(test, checkpoints_enter, checkpoints_leave)

/* In JSON given to these, ' stands for ". Byte i of a file's data is checkpoints_byte(i), for the
 * first MiB; the rest is a hole. */
void checkpoints_write(const char *path, const char *header, uint64_t data_bytes);
void checkpoints_write_text(const char *path, const char *text);
void checkpoints_write_bytes(const char *path, const void *bytes, size_t count);

static inline uint8_t checkpoints_byte(uint64_t i) { return (uint8_t)(i * 7 + i / 251); }

#endif
