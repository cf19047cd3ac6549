/* Runs a fuzz target once on each file named, for builds without libFuzzer. */
#include "fuzz.h"

int main(int argc, char **argv) {
    static uint8_t data[1 << 16];
    REQUIRE(argc > 1);
    for (int i = 1; i < argc; i++) {
        FILE *file = fopen(argv[i], "rb");
        if (!file) abort();
        size_t size = fread(data, 1, sizeof data, file);
        REQUIRE(feof(file) && fclose(file) == 0);
        (void)fprintf(stderr, "%s\n", argv[i]);
        LLVMFuzzerTestOneInput(data, size);
    }
    return 0;
}
