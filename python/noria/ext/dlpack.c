/* Memory handed to PyTorch as DLPack capsules, in the unversioned layout that every release takes.
 */
#include "binding.h"

#include <stdlib.h>

enum { DL_UINT = 1 };

/* DLManagedTensor, with its nested structs written out. */
typedef struct dl_managed {
    void *data;
    int32_t device_type;
    int32_t device_index;
    int32_t ndim;
    uint8_t type_code;
    uint8_t type_bits;
    uint16_t type_lanes;
    int64_t *shape;
    int64_t *strides;
    uint64_t byte_offset;
    void *manager_context;
    void (*deleter)(struct dl_managed *self);
} dl_managed;

typedef struct {
    dl_managed managed;
    int64_t length;
    int64_t stride;
    void (*drop)(void *context);
} exported;

static const char unused_name[] = "dltensor";

static void delete_exported(dl_managed *managed) {
    exported *self = (exported *)managed;
    self->drop(managed->manager_context);
    free(self);
}

/* A consumer renames the capsule, and then calls the deleter itself. */
static void destroy_capsule(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, unused_name))
        delete_exported(PyCapsule_GetPointer(capsule, unused_name));
}

PyObject *noria_py_export(void *data, uint64_t bytes, int device_type, int device_index,
                          void (*drop)(void *context), void *context) {
    exported *self = malloc(sizeof *self);
    if (!self) {
        drop(context);
        return PyErr_NoMemory();
    }
    *self = (exported){
        .managed = {.data = data,
                    .device_type = device_type,
                    .device_index = device_index,
                    .ndim = 1,
                    .type_code = DL_UINT,
                    .type_bits = 8,
                    .type_lanes = 1,
                    .shape = &self->length,
                    .strides = &self->stride,
                    .manager_context = context,
                    .deleter = delete_exported},
        .length = (int64_t)bytes,
        .stride = 1,
        .drop = drop,
    };
    PyObject *capsule = PyCapsule_New(self, unused_name, destroy_capsule);
    if (!capsule) delete_exported(&self->managed);
    return capsule;
}
