/* The stash's workers: each finds the next piece that can cross its link, and moves it. */
#include <string.h>

#include "runtime/stash.h"

/* How far past an entry's first unfinished piece a worker looks. */
#define REACH 32

typedef enum { DOWNLOAD, WRITE, READ, UPLOAD } job_kind;

typedef struct {
    job_kind kind;
    stash_entry *entry;
    stash_piece *piece;
    uint64_t start, bytes; /* in the entry's extent, which begins with its skew */
} job;

static const stash_stage stage_of[] = {[DOWNLOAD] = STASH_DOWNLOADED,
                                       [WRITE] = STASH_WRITTEN,
                                       [READ] = STASH_RETURNED,
                                       [UPLOAD] = STASH_RETURNED};

/* ---- Finding a job ---- */

static bool is_ready(const noria_stash *stash, job_kind kind, const stash_piece *piece) {
    if (piece->busy || piece->reached[stage_of[kind]]) return false;
    if (kind == DOWNLOAD || stash->on_host) return true;
    return kind == READ ? !piece->block : piece->block != NULL;
}

static bool needs_block(const noria_stash *stash, job_kind kind) {
    return !stash->on_host && (kind == DOWNLOAD || kind == READ);
}

/* Downloads leave two pieces free, so that even with the disk full everything can be read back. */
static bool has_room(const noria_stash *stash, const job *work) {
    if (!needs_block(stash, work->kind)) return true;
    uint64_t reserve = work->kind == DOWNLOAD ? 2 * stash->piece_bytes : 0;
    return stash->used_bytes + noria_stash_block_bytes(work->bytes) + reserve <=
           stash->config.ram_bytes;
}

static bool find_in(const noria_stash *stash, const stash_node *list, job_kind kind, job *out) {
    bool outward = kind == DOWNLOAD || kind == WRITE;
    if (outward && stash->paused) return false;
    for (const stash_node *node = list->next; node->entry; node = node->next) {
        stash_entry *entry = node->entry;
        if (entry->revoked || (outward && entry->claimed)) continue;
        size_t first = entry->done[stage_of[kind]];
        for (size_t i = first; i < noria_min(first + REACH, entry->piece_count); i++) {
            if (!is_ready(stash, kind, &entry->pieces[i])) continue;
            uint64_t start = i * stash->piece_bytes;
            uint64_t rest = entry->skew_bytes + entry->bytes - start;
            *out =
                (job){kind, entry, &entry->pieces[i], start, noria_min(rest, stash->piece_bytes)};
            return has_room(stash, out);
        }
    }
    return false;
}

static bool find(const noria_stash *stash, stash_link link, job *out) {
    if (link == STASH_DISK)
        return find_in(stash, &stash->returning, READ, out) ||
               find_in(stash, &stash->leaving, WRITE, out);
    if (stash->on_host) return false;
    return link == STASH_UP ? find_in(stash, &stash->returning, UPLOAD, out)
                            : find_in(stash, &stash->arriving, DOWNLOAD, out);
}

/* A worker that takes a job wakes the next, so one signal is enough. */
void noria_stash_wake(noria_stash *stash) {
    job work;
    for (int link = 0; link < STASH_LINKS; link++)
        if (find(stash, (stash_link)link, &work)) pthread_cond_signal(&stash->work[link]);
    pthread_cond_broadcast(&stash->changed);
}

bool noria_stash_is_idle(noria_stash *stash) {
    job work;
    for (int link = 0; link < STASH_LINKS; link++)
        if (find(stash, (stash_link)link, &work)) return false;
    return stash->working == 0;
}

/* ---- Doing it, without the lock ---- */

/* Whole pages go to the disk from where they lie. A page that the source shares with its
 * neighbours goes through a copy, since their bytes are not ours to read. */
static noria_status write_in_place(noria_stash *stash, const job *work, noria_error *err) {
    const stash_entry *entry = work->entry;
    const char *source = (const char *)entry->source.buffer + entry->source.offset;
    uint64_t end = work->start + work->bytes;
    for (uint64_t at = noria_max(work->start, entry->skew_bytes), bytes; at < end; at += bytes) {
        _Alignas(NORIA_PAGE) char page[NORIA_PAGE];
        const char *from = source + (at - entry->skew_bytes);
        uint64_t within = at % NORIA_PAGE;
        bytes = noria_round_down(end - at, NORIA_PAGE);
        if (within || !bytes) {
            bytes = noria_min(NORIA_PAGE - within, end - at);
            memset(page, 0, sizeof page);
            memcpy(page + within, from, bytes);
            from = page;
        }
        NORIA_TRY(noria_spill_write(stash->spill, entry->spill_offset + at - within, within + bytes,
                                    from, err));
    }
    return NORIA_OK;
}

static noria_status queue_copy(noria_stash *stash, const job *work, noria_error *err) {
    void *self = stash->device.self, *host = work->piece->block->data;
    const noria_parcel *there = work->kind == UPLOAD ? &work->entry->target : &work->entry->source;
    uint64_t offset = there->offset + work->start;
    if (work->kind == UPLOAD)
        return stash->ops.upload(self, there->buffer, offset, host, work->bytes, err);
    return stash->ops.download(self, host, there->buffer, offset, work->bytes, err);
}

/* Our stream waits for the caller's, and this thread for ours. The caller's waits for nothing. */
static noria_status copy(noria_stash *stash, const job *work, void **fence, noria_error *err) {
    const noria_device_ops *ops = &stash->ops;
    if (!ops->fence_create) return queue_copy(stash, work, err);
    void *self = stash->device.self;
    void *stream =
        work->kind == UPLOAD ? stash->device.upload_stream : stash->device.download_stream;
    if (!*fence) NORIA_TRY(ops->fence_create(self, 0, fence, err));
    NORIA_TRY(ops->stream_wait(self, stream, work->entry->fence, err));
    noria_status status = queue_copy(stash, work, err);
    if (status == NORIA_OK) status = ops->fence_record(self, *fence, stream, err);
    if (status == NORIA_OK) status = ops->fence_wait(self, *fence, err);
    /* The copy may be running still, on memory that is about to be reused. */
    if (status != NORIA_OK) (void)ops->synchronize(self, NULL);
    return status;
}

static noria_status run(noria_stash *stash, const job *work, void **fence, noria_error *err) {
    if (work->kind == DOWNLOAD || work->kind == UPLOAD) return copy(stash, work, fence, err);
    if (work->kind == WRITE && stash->on_host) return write_in_place(stash, work, err);
    uint64_t offset = work->entry->spill_offset + work->start;
    void *host = stash->on_host ? (char *)work->entry->target.buffer + work->start
                                : work->piece->block->data;
    if (work->kind == WRITE) return noria_spill_write(stash->spill, offset, work->bytes, host, err);
    return noria_spill_read(stash->spill, offset, work->bytes, host, err);
}

/* ---- Before and after, with the lock ---- */

static noria_status prepare(noria_stash *stash, const job *work, noria_error *err) {
    stash_entry *entry = work->entry;
    if (work->kind == WRITE && !entry->has_extent) {
        NORIA_TRY(noria_spill_alloc(stash->spill, entry->skew_bytes + entry->bytes,
                                    &entry->spill_offset, err));
        entry->has_extent = true;
    }
    if (!needs_block(stash, work->kind)) return NORIA_OK;
    NORIA_TRY(noria_stash_block_take(stash, work->bytes, true, &work->piece->block, err));
    noria_stash_block_pin(stash, work->piece->block);
    return NORIA_OK;
}

static void give_block(noria_stash *stash, stash_piece *piece) {
    if (piece->block) noria_stash_block_give(stash, piece->block, true);
    piece->block = NULL;
}

static void succeed(noria_stash *stash, const job *work) {
    stash_entry *entry = work->entry;
    uint64_t *const counters[] = {[DOWNLOAD] = &stash->stats.bytes_from_device,
                                  [WRITE] = &stash->stats.bytes_spilled,
                                  [READ] = &stash->stats.bytes_read,
                                  [UPLOAD] = &stash->stats.bytes_to_device};
    *counters[work->kind] += work->bytes - (work->start ? 0 : entry->skew_bytes);
    if (work->kind == READ && !stash->on_host) return; /* half way: the upload follows */

    stash_stage stage = stage_of[work->kind];
    bool *reached = work->piece->reached;
    reached[stage] = true;
    while (!stash_reached(entry, stage) && entry->pieces[entry->done[stage]].reached[stage])
        entry->done[stage]++;
    if (reached[STASH_WRITTEN] && (reached[STASH_RETURNED] || !entry->target.bytes))
        give_block(stash, work->piece);
    if (work->kind == DOWNLOAD && stash_reached(entry, stage))
        stash_list_remove(&entry->in_arriving);
    if (work->kind == WRITE && stash_reached(entry, stage) && entry->leaving)
        stash_list_remove(&entry->in_tier);
}

static void fail(noria_stash *stash, const job *work, uint64_t attempt, const noria_error *cause) {
    stash_entry *entry = work->entry;
    if (needs_block(stash, work->kind)) give_block(stash, work->piece);
    if (work->kind == READ || work->kind == UPLOAD) {
        /* If it was only read ahead, its take tries again. */
        entry->revoked = true;
        if (entry->failure) *entry->failure = *cause;
    } else if (!stash->paused && attempt == stash->attempts && !entry->dropped) {
        stash->paused = true;
        stash->failure = *cause;
        stash->failed_key = entry->key;
    }
}

static void do_job(noria_stash *stash, const job *work, void **fence) {
    noria_error err = {.message = "the device failed to copy"};
    uint64_t attempt = stash->attempts;
    stash->working++;
    work->entry->jobs++;
    work->piece->busy = true;
    noria_status status = prepare(stash, work, &err);
    if (status == NORIA_OK) {
        noria_stash_wake(stash);
        pthread_mutex_unlock(&stash->lock);
        status = run(stash, work, fence, &err);
        pthread_mutex_lock(&stash->lock);
    }
    work->piece->busy = false;
    work->entry->jobs--;
    err.status = status;
    if (status == NORIA_OK)
        succeed(stash, work);
    else
        fail(stash, work, attempt, &err);
    noria_stash_settle(stash, work->entry);
    noria_stash_trim_heap(stash);
    if (--stash->working == 0) pthread_cond_broadcast(&stash->changed);
}

void *noria_stash_work(void *argument) {
    stash_worker *worker = argument;
    noria_stash *stash = worker->stash;
    void *fence = NULL;
    if (stash->ops.thread_start) stash->ops.thread_start(stash->device.self);
    pthread_mutex_lock(&stash->lock);
    while (!stash->closing) {
        job work;
        if (find(stash, worker->link, &work))
            do_job(stash, &work, &fence);
        else
            pthread_cond_wait(&stash->work[worker->link], &stash->lock);
    }
    bool closer = stash->closer == worker;
    pthread_mutex_unlock(&stash->lock);
    if (fence) stash->ops.fence_destroy(stash->device.self, fence);
    if (closer) noria_stash_finish(stash);
    return NULL;
}
