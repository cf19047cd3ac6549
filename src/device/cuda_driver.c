/* Finds the CUDA driver at run time, and explains its results. */
#include "device/cuda_driver.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#define NEEDS_DRIVER "install an NVIDIA driver for CUDA 12 or later, or use the CPU"

static noria_status find_functions(cu_lookup lookup, noria_cuda_driver *driver, noria_error *err) {
#define ROW(name, parameters) {#name, offsetof(noria_cuda_driver, name)},
    static const struct {
        const char *name;
        size_t offset;
    } rows[] = {CUDA_FUNCTIONS(ROW)};
#undef ROW
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
        void *function = NULL;
        unsigned why = 0;
        cu_result result =
            lookup(rows[i].name, &function, CUDA_ABI_VERSION, CU_LOOKUP_LEGACY_STREAM, &why);
        if (result == CU_E_STUB_LIBRARY)
            return noria_fail_native(err, NORIA_E_DEVICE, (int)result,
                                     "libcuda is the toolkit's stub, not a driver; " NEEDS_DRIVER);
        /* A function that the driver lacks gives success and NULL. */
        if (result != CU_OK || !function)
            return noria_fail_native(err, NORIA_E_DEVICE, (int)result,
                                     "the CUDA driver is too old to have %s; " NEEDS_DRIVER,
                                     rows[i].name);
        memcpy((char *)driver + rows[i].offset, &function, sizeof function);
    }
    return NORIA_OK;
}

noria_status noria_cuda_driver_load(noria_cuda_driver *driver, noria_error *err) {
    const char *path = secure_getenv("NORIA_LIBCUDA");
    if (!path || !*path) path = "libcuda.so.1";
    /* Never closed: the driver runs threads and exit handlers of its own. */
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) /* NOLINTNEXTLINE(concurrency-mt-unsafe): its state is per thread */
        return noria_fail(err, NORIA_E_DEVICE, "no CUDA driver (%s); " NEEDS_DRIVER, dlerror());
    void *symbol = dlsym(library, "cuGetProcAddress_v2");
    if (!symbol)
        return noria_fail(err, NORIA_E_DEVICE, "%s is not a recent CUDA driver; " NEEDS_DRIVER,
                          path);
    cu_lookup lookup;
    memcpy(&lookup, &symbol, sizeof lookup);
    NORIA_TRY(find_functions(lookup, driver, err));

    cu_result result = driver->cuInit(0);
    if (result == CU_OK) return NORIA_OK;
    return noria_fail_native(err, NORIA_E_DEVICE, (int)result,
                             "the CUDA driver finds no usable GPU (%s, error %u); check nvidia-smi "
                             "and CUDA_VISIBLE_DEVICES, or use the CPU",
                             noria_cuda_result_text(driver, result), result);
}

const char *noria_cuda_result_text(const noria_cuda_driver *driver, cu_result result) {
    const char *text = NULL;
    return driver->cuGetErrorString(result, &text) == CU_OK && text ? text : "unknown error";
}

bool noria_cuda_is_sticky(cu_result result) {
    switch (result) {
    case CU_E_ECC:
    case CU_E_CONTAINED:
    case CU_E_ILLEGAL_ADDRESS:
    case CU_E_LAUNCH_TIMEOUT:
    case CU_E_ASSERT:
    case CU_E_TENSOR_MEMORY_LEAK:
    case CU_E_MPS_TERMINATED:
    case CU_E_EXTERNAL_DEVICE:
        return true;
    default:
        return result >= CU_E_HARDWARE_STACK && result <= CU_E_LAUNCH_FAILED;
    }
}
