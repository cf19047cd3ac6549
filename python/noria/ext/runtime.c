/* _core.Runtime: noria.h's runtime, one method for each function. */
#include "objects.h"

#include "device.h"

enum { DRAIN_SLICE_MS = 50, READ_SLICE_BYTES = 64 << 20, DL_CPU = 1 };

static PyTypeObject *runtime_type;

static void close_if_idle(py_runtime *self) {
    noria_runtime *rt = self->rt;
    if (!self->closed || self->callers || !rt) return;
    self->rt = NULL;
    NORIA_PY_UNLOCKED(noria_runtime_close(rt));
}

noria_runtime *noria_py_enter(PyObject *object) {
    if (!object || Py_TYPE(object) != runtime_type) {
        PyErr_SetString(PyExc_TypeError, "expected a noria._core.Runtime");
        return NULL;
    }
    py_runtime *self = (py_runtime *)object;
    if (self->closed) {
        noria_py_refuse("this Offload is closed; call noria.offload() again");
        return NULL;
    }
    self->callers++;
    return self->rt;
}

void noria_py_leave(PyObject *object) {
    py_runtime *self = (py_runtime *)object;
    self->callers--;
    close_if_idle(self);
}

/* Runs `call`, an expression in `rt` and `err`, off the GIL, and sets `ok`. */
#define CALL(ok, self, call)                                                                       \
    do {                                                                                           \
        noria_error err;                                                                           \
        noria_status status = NORIA_E_STATE;                                                       \
        noria_runtime *rt = noria_py_enter(self);                                                  \
        if (rt) {                                                                                  \
            NORIA_PY_UNLOCKED(status = (call));                                                    \
            noria_py_leave(self);                                                                  \
            if (status != NORIA_OK) noria_py_raise(&err);                                          \
        }                                                                                          \
        (ok) = status == NORIA_OK;                                                                 \
    } while (0)

static PyObject *none_if(bool ok) { return ok ? Py_NewRef(Py_None) : NULL; }

static PyObject *id_if(bool ok, uint32_t id) { return ok ? PyLong_FromUnsignedLong(id) : NULL; }

/* Sets *out to a new reference, or to NULL where the attribute is None. */
static int optional_attribute(PyObject *object, const char *name, PyObject **out) {
    *out = PyObject_GetAttrString(object, name);
    if (!*out) return -1;
    if (*out == Py_None) Py_CLEAR(*out);
    return 0;
}

static int read_backend(py_runtime *self, PyObject *backend) {
    PyObject *dlpack = NULL;
    if (optional_attribute(backend, "stream", &self->stream) < 0 ||
        optional_attribute(backend, "dlpack", &dlpack) < 0)
        return -1;
    if (!dlpack) return optional_attribute(backend, "view", &self->view);
    int parsed = PyArg_ParseTuple(dlpack, "ii", &self->device_type, &self->device_index);
    Py_DECREF(dlpack);
    return parsed ? 0 : -1;
}

static int open_runtime(py_runtime *self, PyObject *backend, noria_config config) {
    NORIA_INIT(noria_device, device);
    PyObject *capsule = PyObject_CallMethod(backend, "open", NULL);
    if (!capsule) return -1;
    int taken = noria_py_take_device(capsule, &device);
    Py_DECREF(capsule);
    if (taken < 0) return -1;
    config.device = &device;
    config.warn = noria_py_warn;
    noria_error err;
    noria_status status = NORIA_OK;
    NORIA_PY_UNLOCKED(status = noria_runtime_open(&config, &self->rt, &err));
    if (status == NORIA_OK) return 0;
    noria_py_raise(&err);
    return -1;
}

static PyObject *runtime_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *names[] = {
        "backend",          "vram_bytes", "ram_bytes",   "pinned_bytes", "flags",
        "lookahead_blocks", "sharers",    "patience_ms", "spill_dir",    NULL};
    NORIA_INIT(noria_config, config);
    PyObject *backend = NULL;
    PyObject *spill_dir = Py_None;
    PyObject *spill_bytes = NULL;
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "O|$O&O&O&O&O&O&O&O:Runtime", names, &backend, noria_py_u64,
            &config.vram_bytes, noria_py_u64, &config.ram_bytes, noria_py_u64, &config.pinned_bytes,
            noria_py_u32, &config.flags, noria_py_u32, &config.lookahead_blocks, noria_py_u32,
            &config.sharers, noria_py_u32, &config.patience_ms, &spill_dir))
        return NULL;
    if (spill_dir != Py_None) {
        if (!PyUnicode_FSConverter(spill_dir, (void *)&spill_bytes)) return NULL;
        config.spill_dir = PyBytes_AsString(spill_bytes);
    }
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && (read_backend((py_runtime *)self, backend) < 0 ||
                 open_runtime((py_runtime *)self, backend, config) < 0))
        Py_CLEAR(self);
    Py_XDECREF(spill_bytes);
    return self;
}

static PyObject *runtime_close(PyObject *object, PyObject *unused) {
    (void)unused;
    py_runtime *self = (py_runtime *)object;
    self->closed = true;
    close_if_idle(self);
    Py_RETURN_NONE;
}

static void runtime_dealloc(PyObject *object) {
    py_runtime *self = (py_runtime *)object;
    self->closed = true;
    close_if_idle(self);
    Py_XDECREF(self->stream);
    Py_XDECREF(self->view);
    noria_py_free(object);
}

static PyObject *runtime_closed(PyObject *self, void *unused) {
    (void)unused;
    return PyBool_FromLong(((py_runtime *)self)->closed);
}

static PyObject *runtime_plan(PyObject *self, PyObject *unused) {
    (void)unused;
    bool ok = false;
    CALL(ok, self, noria_runtime_plan(rt, &err));
    return none_if(ok);
}

static PyObject *runtime_resize(PyObject *self, PyObject *args) {
    int tier = 0;
    uint64_t bytes = 0;
    bool ok = PyArg_ParseTuple(args, "iO&:resize", &tier, noria_py_u64, &bytes);
    if (ok) CALL(ok, self, noria_runtime_resize(rt, (noria_tier)tier, bytes, &err));
    return none_if(ok);
}

static noria_status drain_in_slices(noria_runtime *rt, uint32_t timeout_ms, noria_error *err) {
    for (; timeout_ms > DRAIN_SLICE_MS; timeout_ms -= DRAIN_SLICE_MS) {
        noria_status status = noria_runtime_drain(rt, DRAIN_SLICE_MS, err);
        if (status != NORIA_E_BUSY || noria_py_interrupted(NULL)) return status;
    }
    return noria_runtime_drain(rt, timeout_ms, err);
}

static PyObject *runtime_drain(PyObject *self, PyObject *args) {
    uint32_t timeout_ms = 0;
    bool ok = PyArg_ParseTuple(args, "O&:drain", noria_py_u32, &timeout_ms);
    if (ok) CALL(ok, self, drain_in_slices(rt, timeout_ms, &err));
    return none_if(ok);
}

static PyObject *component_add(PyObject *self, PyObject *args) {
    const char *name = NULL;
    int role = 0;
    uint32_t id = 0;
    bool ok = PyArg_ParseTuple(args, "si:component_add", &name, &role);
    if (ok) CALL(ok, self, noria_component_add(rt, name, (noria_role)role, &id, &err));
    return id_if(ok, id);
}

static PyObject *call_on_id(PyObject *self, PyObject *number,
                            noria_status (*function)(noria_runtime *, uint32_t, noria_error *)) {
    uint32_t id = 0;
    bool ok = noria_py_u32(number, &id);
    if (ok) CALL(ok, self, function(rt, id, &err));
    return none_if(ok);
}

static PyObject *component_evict(PyObject *self, PyObject *id) {
    return call_on_id(self, id, noria_component_evict);
}

static PyObject *reserve(PyObject *self, PyObject *args) {
    uint32_t component = 0;
    int tier = 0;
    long long bytes = 0;
    bool ok = PyArg_ParseTuple(args, "O&iL:reserve", noria_py_u32, &component, &tier, &bytes);
    if (ok) CALL(ok, self, noria_reserve(rt, component, (noria_tier)tier, bytes, &err));
    return none_if(ok);
}

static PyObject *source_open(PyObject *self, PyObject *path) {
    PyObject *encoded = NULL;
    if (!PyUnicode_FSConverter(path, (void *)&encoded)) return NULL;
    const char *text = PyBytes_AsString(encoded);
    uint32_t id = 0;
    bool ok = false;
    CALL(ok, self, noria_source_open(rt, text, &id, &err));
    Py_DECREF(encoded);
    return id_if(ok, id);
}

static PyObject *list_ranges(const noria_range *ranges, Py_ssize_t count) {
    PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++) {
        PyObject *item =
            Py_BuildValue("IKK", ranges[i].source, (unsigned long long)ranges[i].offset,
                          (unsigned long long)ranges[i].bytes);
        if (!item || PyList_SetItem(list, i, item) < 0) Py_CLEAR(list);
    }
    return list;
}

static int to_address(PyObject *number, void *out) {
    *(void **)out = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

static PyObject *source_locate(PyObject *self, PyObject *sequence) {
    PyObject *spans = PySequence_Tuple(sequence);
    if (!spans) return NULL;
    Py_ssize_t count = PyTuple_Size(spans);
    const void **addresses = (const void **)PyMem_Calloc((size_t)count, sizeof *addresses);
    noria_range *ranges = PyMem_Calloc((size_t)count, sizeof *ranges);
    bool ok = addresses && ranges;
    if (!ok) PyErr_NoMemory();
    for (Py_ssize_t i = 0; ok && i < count; i++)
        ok = PyArg_Parse(PyTuple_GetItem(spans, i), "(O&O&)", to_address, &addresses[i],
                         noria_py_u64, &ranges[i].bytes);
    if (ok) CALL(ok, self, noria_source_locate(rt, addresses, ranges, (size_t)count, &err));
    PyObject *found = ok ? list_ranges(ranges, count) : NULL;
    PyMem_Free(ranges);
    PyMem_Free((void *)addresses);
    Py_DECREF(spans);
    return found;
}

static noria_range *parse_ranges(PyObject *sequence, size_t *count) {
    PyObject *items = PySequence_Tuple(sequence);
    if (!items) return NULL;
    *count = (size_t)PyTuple_Size(items);
    noria_range *ranges = PyMem_Calloc(*count, sizeof *ranges);
    if (!ranges) PyErr_NoMemory();
    for (size_t i = 0; ranges && i < *count; i++) {
        if (!PyArg_Parse(PyTuple_GetItem(items, (Py_ssize_t)i), "(O&O&O&)", noria_py_u32,
                         &ranges[i].source, noria_py_u64, &ranges[i].offset, noria_py_u64,
                         &ranges[i].bytes)) {
            PyMem_Free(ranges);
            ranges = NULL;
        }
    }
    Py_DECREF(items);
    return ranges;
}

static PyObject *weight_add(PyObject *self, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"name",   "ranges",      "memory", "memory_bytes", "stored",
                            "served", "align_bytes", "flags",  "row_bytes",    "component",
                            "block",  "unit_with",   NULL};
    NORIA_INIT(noria_weight_desc, desc);
    PyObject *sequence = NULL;
    int stored = 0;
    int served = 0;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "s|$OO&O&iiO&O&O&O&O&O&:weight_add", names,
                                     &desc.name, &sequence, to_address, &desc.memory, noria_py_u64,
                                     &desc.memory_bytes, &stored, &served, noria_py_u32,
                                     &desc.align_bytes, noria_py_u32, &desc.flags, noria_py_u64,
                                     &desc.row_bytes, noria_py_u32, &desc.component, noria_py_u32,
                                     &desc.block, noria_py_u32, &desc.unit_with))
        return NULL;
    noria_range *ranges = sequence ? parse_ranges(sequence, &desc.range_count) : NULL;
    if (sequence && !ranges) return NULL;
    desc.ranges = desc.range_count ? ranges : NULL;
    desc.stored = (noria_dtype)stored;
    desc.served = (noria_dtype)served;
    noria_py_tend_heap(desc.memory_bytes);
    uint32_t id = 0;
    bool ok = false;
    CALL(ok, self, noria_weight_add(rt, &desc, &id, &err));
    PyMem_Free(ranges);
    return id_if(ok, id);
}

static PyObject *weight_adopt(PyObject *self, PyObject *id) {
    return call_on_id(self, id, noria_weight_adopt);
}

static PyObject *weight_remove(PyObject *self, PyObject *id) {
    return call_on_id(self, id, noria_weight_remove);
}

static PyObject *weight_read(PyObject *self, PyObject *args) {
    uint32_t id = 0;
    uint64_t offset = 0;
    uint64_t bytes = 0;
    char *dst = NULL;
    bool ok = PyArg_ParseTuple(args, "O&O&O&O&:weight_read", noria_py_u32, &id, noria_py_u64,
                               &offset, noria_py_u64, &bytes, to_address, &dst);
    for (uint64_t done = 0; ok && done < bytes; done += READ_SLICE_BYTES) {
        uint64_t slice = bytes - done < READ_SLICE_BYTES ? bytes - done : READ_SLICE_BYTES;
        CALL(ok, self, noria_weight_read(rt, id, offset + done, slice, dst + done, &err));
        ok = ok && PyErr_CheckSignals() == 0;
    }
    return none_if(ok);
}

static void drop_mapping(void *mapping) { noria_mapping_release(mapping); }

static PyObject *weight_map(PyObject *self, PyObject *number) {
    NORIA_INIT(noria_weight_info, info);
    uint32_t id = 0;
    void *data = NULL;
    noria_mapping *mapping = NULL;
    bool ok = noria_py_u32(number, &id);
    if (ok) CALL(ok, self, noria_weight_info_get(rt, id, &info, &err));
    if (ok) CALL(ok, self, noria_weight_map(rt, id, &data, &mapping, &err));
    return ok ? noria_py_export(data, info.bytes, DL_CPU, 0, drop_mapping, mapping) : NULL;
}

static PyObject *weight_info(PyObject *self, PyObject *number) {
    NORIA_INIT(noria_weight_info, info);
    uint32_t id = 0;
    bool ok = noria_py_u32(number, &id);
    if (ok) CALL(ok, self, noria_weight_info_get(rt, id, &info, &err));
    if (!ok) return NULL;
    return Py_BuildValue("{sKsKsKsKsKsssO}", NORIA_PY_FIELD(info, bytes),
                         NORIA_PY_FIELD(info, kept_in), NORIA_PY_FIELD(info, nearest),
                         NORIA_PY_FIELD(info, kept_rows), NORIA_PY_FIELD(info, edits), "reason",
                         info.reason, "in_checkpoint", info.in_checkpoint ? Py_True : Py_False);
}

static PyObject *prefetch(PyObject *self, PyObject *sequence) {
    size_t count = 0;
    noria_request *requests = noria_py_parse_requests(sequence, &count);
    if (!requests) return NULL;
    bool ok = false;
    CALL(ok, self, noria_prefetch(rt, requests, count, &err));
    noria_py_free_requests(requests, count);
    return none_if(ok);
}

static PyObject *stats(PyObject *self, PyObject *args) {
    NORIA_INIT(noria_stats, now);
    uint32_t component = 0;
    bool ok = PyArg_ParseTuple(args, "|O&:stats", noria_py_u32, &component);
    if (ok) CALL(ok, self, noria_stats_get(rt, component, &now, &err));
    if (!ok) return NULL;
#define F(field) NORIA_PY_FIELD(now, field)
    return Py_BuildValue("{sKsKsKsKsK sKsKsKsKsK sKsKsKsKsK sKsKsKsKsK sK}", F(bytes_read),
                         F(bytes_cached), F(bytes_to_device), F(bytes_from_device),
                         F(bytes_spilled), F(hits), F(misses), F(stall_ns), F(load_ns),
                         F(unload_ns), F(weight_bytes), F(ram_bytes), F(vram_bytes),
                         F(peak_ram_bytes), F(peak_vram_bytes), F(ahead_bytes), F(peak_ahead_bytes),
                         F(pinned_bytes), F(ram_budget_bytes), F(vram_budget_bytes), F(leases));
#undef F
}

static PyObject *plan_preview(PyObject *self, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"vram_bytes", "ram_bytes", NULL};
    NORIA_INIT(noria_plan_summary, plan);
    uint64_t vram = 0;
    uint64_t ram = 0;
    bool ok = PyArg_ParseTupleAndKeywords(args, kwargs, "|O&O&:plan_preview", names, noria_py_u64,
                                          &vram, noria_py_u64, &ram);
    if (ok) CALL(ok, self, noria_plan_preview(rt, vram, ram, &plan, &err));
    if (!ok) return NULL;
#define F(field) NORIA_PY_FIELD(plan, field)
    return Py_BuildValue("{sKsKsKsK sKsKsKsK}", F(least_vram_bytes), F(least_ram_bytes),
                         F(window_bytes), F(staging_bytes), F(kept_device_bytes),
                         F(kept_host_bytes), F(step_read_bytes), F(step_upload_bytes));
#undef F
}

static PyObject *links_measure(PyObject *self, PyObject *unused) {
    (void)unused;
    double read_rate = 0;
    double upload_rate = 0;
    bool ok = false;
    CALL(ok, self, noria_links_measure(rt, &read_rate, &upload_rate, &err));
    return ok ? Py_BuildValue("dd", read_rate, upload_rate) : NULL;
}

static PyObject *trace_start(PyObject *self, PyObject *path) {
    PyObject *encoded = NULL;
    if (!PyUnicode_FSConverter(path, (void *)&encoded)) return NULL;
    const char *text = PyBytes_AsString(encoded);
    bool ok = false;
    CALL(ok, self, noria_trace_start(rt, text, &err));
    Py_DECREF(encoded);
    return none_if(ok);
}

static PyObject *trace_stop(PyObject *self, PyObject *unused) {
    (void)unused;
    bool ok = false;
    CALL(ok, self, noria_trace_stop(rt, &err));
    return none_if(ok);
}

static PyMethodDef methods[] = {
    {"close", runtime_close, METH_NOARGS, NULL},
    {"plan", runtime_plan, METH_NOARGS, NULL},
    {"resize", runtime_resize, METH_VARARGS, NULL},
    {"drain", runtime_drain, METH_VARARGS, NULL},
    {"component_add", component_add, METH_VARARGS, NULL},
    {"component_evict", component_evict, METH_O, NULL},
    {"reserve", reserve, METH_VARARGS, NULL},
    {"source_open", source_open, METH_O, NULL},
    {"source_locate", source_locate, METH_O, NULL},
    {"weight_add", NORIA_PY_METHOD(weight_add), METH_VARARGS | METH_KEYWORDS, NULL},
    {"weight_adopt", weight_adopt, METH_O, NULL},
    {"weight_remove", weight_remove, METH_O, NULL},
    {"weight_read", weight_read, METH_VARARGS, NULL},
    {"weight_map", weight_map, METH_O, NULL},
    {"weight_info", weight_info, METH_O, NULL},
    {"acquire", noria_py_runtime_acquire, METH_VARARGS, NULL},
    {"prefetch", prefetch, METH_O, NULL},
    {"stats", stats, METH_VARARGS, NULL},
    {"plan_preview", NORIA_PY_METHOD(plan_preview), METH_VARARGS | METH_KEYWORDS, NULL},
    {"links_measure", links_measure, METH_NOARGS, NULL},
    {"trace_start", trace_start, METH_O, NULL},
    {"trace_stop", trace_stop, METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef properties[] = {{.name = "closed", .get = runtime_closed}, {0}};

int noria_py_add_runtime(PyObject *module) {
    static PyType_Slot slots[] = {{Py_tp_new, (void *)runtime_new},
                                  {Py_tp_dealloc, (void *)runtime_dealloc},
                                  {Py_tp_methods, methods},
                                  {Py_tp_getset, properties},
                                  {0}};
    static PyType_Spec spec = {.name = "noria._core.Runtime",
                               .basicsize = sizeof(py_runtime),
                               .flags = Py_TPFLAGS_DEFAULT,
                               .slots = slots};
    runtime_type = noria_py_add_type(module, &spec);
    return runtime_type ? 0 : -1;
}
