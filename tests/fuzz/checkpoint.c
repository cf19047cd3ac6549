/* Any checkpoint is refused in one line, or gives tensors that lie inside files of its folder.
 *
 * The input's first byte says what the rest is: 'H' a header that DATA_BYTES of data follow, 'I' an
 * index beside the good shards "a" and "b", anything else a whole file. */
#include <endian.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fuzz.h"
#include "noria.h"

enum { DATA_BYTES = 16 };

/* In RAM, or the disk would set the pace. */
static char folder[] = "/dev/shm/noria-fuzz-XXXXXX";
static const char *const names[] = {"a", "b", "input", "input.json"};
static char paths[4][sizeof folder + 16];

static void write_file(const char *path, const void *text, size_t size, int as_header) {
    static const char data[DATA_BYTES];
    uint64_t length = htole64(size);
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    if (as_header) REQUIRE(write(fd, &length, sizeof length) == sizeof length);
    REQUIRE(write(fd, text, size) == (ssize_t)size);
    if (as_header) REQUIRE(write(fd, data, sizeof data) == sizeof data);
    /* Opening a file that was written in this very clock tick waits for the next. */
    REQUIRE(futimens(fd, (struct timespec[2]){{0}}) == 0 && close(fd) == 0);
}

static void remove_folder(void) {
    for (int i = 0; i < 4; i++) unlink(paths[i]);
    rmdir(folder);
}

static void make_folder(void) {
    static const char shard[] = "{\"x\":{\"dtype\":\"F32\",\"shape\":[2],\"data_offsets\":[0,8]},"
                                "\"y\":{\"dtype\":\"I64\",\"shape\":[],\"data_offsets\":[8,16]}}";
    REQUIRE(mkdtemp(folder) && atexit(remove_folder) == 0);
    for (int i = 0; i < 4; i++) (void)snprintf(paths[i], sizeof *paths, "%s/%s", folder, names[i]);
    for (int i = 0; i < 2; i++) write_file(paths[i], shard, sizeof shard - 1, 1);
}

static void check_tensor(const noria_checkpoint *checkpoint, size_t index) {
    NORIA_INIT(noria_tensor_info, info);
    size_t found = SIZE_MAX;
    struct stat file = {0};
    REQUIRE(noria_checkpoint_tensor(checkpoint, index, &info, NULL) == NORIA_OK);
    REQUIRE(noria_checkpoint_find(checkpoint, info.name, &found, NULL) == NORIA_OK);
    REQUIRE(found == index);
    REQUIRE(strncmp(info.path, folder, strlen(folder)) == 0 && !strstr(info.path, "/../"));
    REQUIRE(stat(info.path, &file) == 0 && info.offset <= (uint64_t)file.st_size);
    REQUIRE(info.bytes <= (uint64_t)file.st_size - info.offset);
    double elements = 1;
    for (uint32_t i = 0; i < info.rank && elements > 0; i++) elements *= (double)info.shape[i];
    REQUIRE(elements / 2 <= (double)info.bytes && (double)info.bytes <= elements * 8);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size == 0) return 0;
    if (!paths[0][0]) make_folder();
    const char *path = paths[data[0] == 'I' ? 3 : 2];
    write_file(path, data + 1, size - 1, data[0] == 'H');

    noria_checkpoint *checkpoint = NULL;
    noria_error err;
    noria_status status = noria_checkpoint_open(path, &checkpoint, &err);
    if (status != NORIA_OK) {
        REQUIRE(status == NORIA_E_SOURCE && !checkpoint);
        require_one_line(&err);
    }
    for (size_t i = 0; i < noria_checkpoint_count(checkpoint); i++) check_tensor(checkpoint, i);
    noria_checkpoint_close(checkpoint);
    return 0;
}
