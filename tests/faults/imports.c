/* Rewrites the table through which a loaded ELF object calls the C library. */
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "faults/internal.h"

typedef struct {
    const char *suffix;
    bool attach;
} request;

static const ElfW(Phdr) * segment(const struct dl_phdr_info *object, uint32_t type) {
    for (size_t i = 0; i < object->dlpi_phnum; i++)
        if (object->dlpi_phdr[i].p_type == type) return &object->dlpi_phdr[i];
    return NULL;
}

static uintptr_t dynamic_value(const struct dl_phdr_info *object, int64_t tag) {
    const ElfW(Dyn) *entry = (void *)(object->dlpi_addr + segment(object, PT_DYNAMIC)->p_vaddr);
    while (entry->d_tag != DT_NULL && entry->d_tag != tag) entry++;
    return entry->d_un.d_val;
}

/* Some loaders have added the object's base to these, and some have not. */
static const void *dynamic_table(const struct dl_phdr_info *object, int64_t tag) {
    uintptr_t value = dynamic_value(object, tag);
    return (void *)(value < object->dlpi_addr ? object->dlpi_addr + value : value);
}

/* The loader made part of the table read-only. It stays writable from here on. */
static void unprotect(const struct dl_phdr_info *object) {
    const ElfW(Phdr) *sealed = segment(object, PT_GNU_RELRO);
    if (!sealed) return;
    uintptr_t start = object->dlpi_addr + sealed->p_vaddr;
    uintptr_t head = start % (uintptr_t)sysconf(_SC_PAGESIZE);
    if (mprotect((void *)(start - head), head + sealed->p_memsz, PROT_READ | PROT_WRITE)) abort();
}

static void rewrite(const struct dl_phdr_info *object, int64_t table, int64_t size, bool attach) {
    const ElfW(Sym) *symbols = dynamic_table(object, DT_SYMTAB);
    const char *names = dynamic_table(object, DT_STRTAB);
    const ElfW(Rela) *relocations = dynamic_table(object, table);
    for (size_t i = 0; i < dynamic_value(object, size) / sizeof *relocations; i++) {
        const char *name = names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name;
        any_function target = calls_find(name, attach);
        if (target) *(any_function *)(object->dlpi_addr + relocations[i].r_offset) = target;
    }
}

/* The program comes first. */
static int visit(struct dl_phdr_info *object, size_t size, void *data) {
    (void)size;
    const request *asked = data;
    const char *found = asked->suffix ? strstr(object->dlpi_name, asked->suffix) : NULL;
    if (asked->suffix && (!found || strcmp(found, asked->suffix) != 0)) return 0;
    unprotect(object);
    rewrite(object, DT_JMPREL, DT_PLTRELSZ, asked->attach);
    rewrite(object, DT_RELA, DT_RELASZ, asked->attach);
    return 1;
}

bool faults_attach(const char *suffix) {
    ledger_clear_blocks(); /* those freed while detached are still listed */
    return dl_iterate_phdr(visit, &(request){suffix, true});
}

void faults_detach(const char *suffix) { (void)dl_iterate_phdr(visit, &(request){suffix, false}); }
