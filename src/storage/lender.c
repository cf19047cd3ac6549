/* Lends page-cache pages to slots, and swaps them for copies before anyone can write the file. */
#include "storage/lender.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "memory/host.h"
#include "storage/guard.h"
#include "storage/spans.h"

/* A loan costs up to two of the 65,530 mappings that a process may have by default. */
#define MOST_LOANS 12288

/* A copy and its original are both resident until they are swapped, so this much goes at a time. */
#define COPY_PIECE (2 * NORIA_MIB)

/* A file that was asked for pages. Its lease is held exactly while it has loans. */
typedef struct creditor {
    struct creditor *next;
    noria_file *file;
    size_t loans;
    bool barred; /* it can never lend */
    bool wanted; /* a writer is waiting */
} creditor;

typedef struct {
    noria_span span; /* addresses */
    creditor *from;
    bool overwritten; /* a recall failed, and the caller went on to use the pages */
} loan;

struct noria_lender {
    pthread_mutex_t lock; /* guards all of this, and every change to a lent range's mapping */
    noria_spans loans;
    creditor *creditors;
    noria_guard guard;
    atomic_bool spoiled;
    noria_error spoilage; /* constant once `spoiled` */
};

static char *pointer_to(uint64_t address) {
    return (char *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
}

/* ---- The books ------------------------------------------------------------------------------ */

static void drop_claim(creditor *from) {
    if (--from->loans > 0) return;
    noria_guard_release(noria_file_descriptor(from->file));
    from->wanted = false;
}

static loan *first_loan(const noria_lender *lender, uint64_t start, uint64_t end) {
    noria_span *span = start < end ? noria_spans_after(&lender->loans, start) : NULL;
    return span && span->start < end ? (loan *)span : NULL;
}

static void book(noria_lender *lender, loan *lent, uint64_t start, uint64_t end) {
    lent->span.start = start;
    lent->span.bytes = end - start;
    noria_spans_insert(&lender->loans, &lent->span);
}

/* Makes sure that no loan reaches across `address`. */
static bool split_at(noria_lender *lender, uint64_t address) {
    loan *head = first_loan(lender, address, address + 1);
    if (!head || head->span.start == address) return true;
    loan *tail = malloc(sizeof *tail);
    if (!tail) return false;
    *tail = *head;
    tail->from->loans++;
    noria_spans_remove(&lender->loans, &head->span);
    book(lender, tail, address, noria_span_end(&head->span));
    book(lender, head, head->span.start, address);
    return true;
}

static void strike(noria_lender *lender, loan *lent) {
    noria_spans_remove(&lender->loans, &lent->span);
    drop_claim(lent->from);
    free(lent);
}

static void strike_all(noria_lender *lender, uint64_t start, uint64_t end) {
    for (loan *lent; (lent = first_loan(lender, start, end));) strike(lender, lent);
}

/* ---- Ending loans --------------------------------------------------------------------------- */

/* Fresh, ordinary memory: at `place`, or anywhere if that is NULL. NULL if there is none. */
static char *map_fresh(char *place, uint64_t bytes) {
    char *fresh = mmap(place, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | (place ? MAP_FIXED : 0), -1, 0);
    if (fresh == MAP_FAILED) return NULL;
    noria_host_advise(fresh, bytes);
    return fresh;
}

/* Whether the lease failed to protect the loan, whose pages may then raise SIGBUS. A file that was
 * only touched still has its lease. */
static bool is_spoiled(noria_lender *lender, const loan *lent) {
    noria_error cause;
    if (!noria_guard_is_wanted(noria_file_descriptor(lent->from->file)) ||
        noria_file_check(lent->from->file, &cause) == NORIA_OK)
        return false;
    if (!atomic_load(&lender->spoiled)) lender->spoilage = cause;
    atomic_store(&lender->spoiled, true);
    return true;
}

/* mremap() swaps pages at one stroke, so readers need not stop. On failure, the loan is what is
 * left of it. */
static bool swap_for_copy(noria_lender *lender, loan *lent) {
    char *place = pointer_to(lent->span.start);
    uint64_t bytes = lent->span.bytes;
    char *copy = map_fresh(NULL, bytes);
    if (!copy) return false;
    uint64_t done = 0;
    while (done < bytes) {
        uint64_t piece = noria_min(bytes - done, COPY_PIECE);
        if (!is_spoiled(lender, lent)) memcpy(copy + done, place + done, piece);
        if (mremap(copy + done, piece, piece, MREMAP_MAYMOVE | MREMAP_FIXED, place + done) ==
            MAP_FAILED)
            break;
        done += piece;
    }
    if (done == bytes) {
        strike(lender, lent);
        return true;
    }
    munmap(copy + done, bytes - done);
    noria_spans_remove(&lender->loans, &lent->span);
    book(lender, lent, lent->span.start + done, noria_span_end(&lent->span));
    return false;
}

/* A loan that cannot be split is copied whole. One that cannot be ended at all stays on the books
 * and under its lease, where it still works as private memory. Later recalls leave it alone: one
 * for another part of a page would wipe what has been written there since. */
static void recall(noria_lender *lender, uint64_t start, uint64_t end) {
    if (!first_loan(lender, start, end)) return;
    (void)split_at(lender, start);
    (void)split_at(lender, end);
    uint64_t at = start;
    for (loan *lent; (lent = first_loan(lender, at, end));) {
        at = noria_span_end(&lent->span);
        if (lent->overwritten) continue;
        if (lent->span.start >= start && at <= end &&
            map_fresh(pointer_to(lent->span.start), lent->span.bytes))
            strike(lender, lent);
        else if (!swap_for_copy(lender, lent))
            lent->overwritten = true;
    }
}

static uint64_t end_of(const void *start, uint64_t bytes) {
    return noria_round_up((uintptr_t)start + bytes, NORIA_PAGE);
}

void noria_lender_recall(noria_lender *lender, void *start, uint64_t bytes) {
    uint64_t page = noria_host_page_bytes();
    uint64_t end = end_of(start, bytes);
    /* A page that the range shares with a neighbour keeps its contents. */
    if ((uintptr_t)start % page || end % page) {
        (void)noria_lender_copy(lender, start, bytes, NULL);
        return;
    }
    pthread_mutex_lock(&lender->lock);
    recall(lender, (uintptr_t)start, end);
    pthread_mutex_unlock(&lender->lock);
}

void noria_lender_forget(noria_lender *lender, void *start, uint64_t bytes) {
    pthread_mutex_lock(&lender->lock);
    strike_all(lender, (uintptr_t)start, end_of(start, bytes));
    pthread_mutex_unlock(&lender->lock);
}

noria_status noria_lender_copy(noria_lender *lender, void *start, uint64_t bytes,
                               noria_error *err) {
    uint64_t page = noria_host_page_bytes();
    uint64_t first = noria_round_down((uintptr_t)start, page);
    uint64_t end = noria_round_up((uintptr_t)start + bytes, page);
    pthread_mutex_lock(&lender->lock);
    (void)split_at(lender, first);
    (void)split_at(lender, end);
    bool copied = true;
    for (loan *lent; copied && (lent = first_loan(lender, first, end));)
        copied = swap_for_copy(lender, lent);
    pthread_mutex_unlock(&lender->lock);
    if (!copied) return noria_fail_nomem(err);
    return noria_lender_check(lender, err);
}

/* The last loan of a file to go releases its lease. What fails is tried at the next alert. */
static void make_way_for_writers(void *context) {
    noria_lender *lender = context;
    pthread_mutex_lock(&lender->lock);
    bool any = false;
    for (creditor *from = lender->creditors; from; from = from->next) {
        from->wanted = from->loans > 0 && noria_guard_is_wanted(noria_file_descriptor(from->file));
        any |= from->wanted;
    }
    uint64_t at = 0;
    for (loan *lent; any && (lent = first_loan(lender, at, UINT64_MAX));) {
        at = noria_span_end(&lent->span);
        if (lent->from->wanted) (void)swap_for_copy(lender, lent);
    }
    pthread_mutex_unlock(&lender->lock);
}

/* ---- Lending -------------------------------------------------------------------------------- */

static creditor *creditor_of(noria_lender *lender, noria_file *file) {
    creditor *from = lender->creditors;
    while (from && from->file != file) from = from->next;
    if (from || !(from = malloc(sizeof *from))) return from;
    *from = (creditor){.next = lender->creditors,
                       .file = file,
                       .barred = !noria_guard_can_hold(noria_file_descriptor(file))};
    lender->creditors = from;
    return from;
}

/* On success the file is unchanged, and stays so until drop_claim(). */
static bool claim(noria_lender *lender, creditor *from) {
    if (from->barred || from->wanted) return false;
    if (from->loans == 0) {
        int code = noria_guard_hold(&lender->guard, noria_file_descriptor(from->file));
        from->barred = code != 0 && code != EAGAIN && code != ENOMEM;
        if (code != 0) return false;
    }
    from->loans++;
    if (noria_file_check(from->file, NULL) == NORIA_OK) return true;
    drop_claim(from);
    return false;
}

static bool map_loan(noria_lender *lender, noria_file *file, uint64_t offset, char *dst,
                     uint64_t bytes) {
    uint64_t start = (uintptr_t)dst;
    creditor *from = creditor_of(lender, file);
    if (!from || lender->loans.count >= MOST_LOANS || !split_at(lender, start) ||
        !split_at(lender, start + bytes) || !claim(lender, from))
        return false;
    loan *lent = malloc(sizeof *lent);
    if (!lent || mmap(dst, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED,
                      noria_file_descriptor(file), (off_t)offset) == MAP_FAILED) {
        /* A failed MAP_FIXED may have unmapped what was there. */
        if (lent) (void)map_fresh(dst, bytes);
        free(lent);
        drop_claim(from);
        return false;
    }
    (void)madvise(dst, bytes, MADV_DONTFORK);
    (void)madvise(dst, bytes, MADV_RANDOM); /* no read-ahead into the rest of the file */
    strike_all(lender, start, start + bytes);
    *lent = (loan){.from = from};
    book(lender, lent, start, start + bytes);
    return true;
}

/* The page faults are left to the threads that compute, which take them side by side. Taking them
 * here holds one of those up while the others wait for it, and made a step a fifth slower. */
bool noria_lender_lend(noria_lender *lender, noria_file *file, uint64_t offset, uint64_t bytes,
                       void *dst) {
    uint64_t page = noria_host_page_bytes();
    bytes = noria_round_up(bytes, NORIA_PAGE);
    bool lent = (offset | bytes | (uintptr_t)dst) % page == 0 &&
                offset + bytes <= noria_round_up(noria_file_size(file), page) &&
                noria_file_is_cached(file, offset, bytes);
    if (lent) {
        pthread_mutex_lock(&lender->lock);
        lent = map_loan(lender, file, offset, dst, bytes);
        pthread_mutex_unlock(&lender->lock);
    }
    if (!lent) noria_lender_recall(lender, dst, bytes);
    return lent;
}

noria_status noria_lender_check(noria_lender *lender, noria_error *err) {
    return atomic_load(&lender->spoiled) ? noria_fail_as(err, &lender->spoilage) : NORIA_OK;
}

noria_status noria_lender_open(noria_lender **out, noria_error *err) {
    noria_lender *lender = calloc(1, sizeof *lender);
    if (!lender) return noria_fail_nomem(err);
    pthread_mutex_init(&lender->lock, NULL);
    lender->guard.alert = make_way_for_writers;
    lender->guard.context = lender;
    *out = lender;
    return NORIA_OK;
}

void noria_lender_close(noria_lender *lender) {
    if (!lender) return;
    pthread_mutex_lock(&lender->lock);
    /* With no memory for a copy, the pages stay right for as long as nobody writes the file. */
    for (loan *lent; (lent = first_loan(lender, 0, UINT64_MAX));)
        if (!swap_for_copy(lender, lent)) strike(lender, lent);
    pthread_mutex_unlock(&lender->lock);
    noria_guard_stop(&lender->guard);
    for (creditor *from; (from = lender->creditors); free(from)) lender->creditors = from->next;
    pthread_mutex_destroy(&lender->lock);
    free(lender);
}
