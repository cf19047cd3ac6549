/* The stash's host memory: blocks that are reused from step to step, inside the budget.
 *
 * Blocks are made and freed under the lock, so that used + idle never passes the budget even for
 * a moment. That is quick, and rare once the sizes of a step have been seen. */
#include <malloc.h>
#include <stdlib.h>

#include "memory/host.h"
#include "runtime/stash.h"

static int group_of(uint64_t bytes) { return 63 - __builtin_clzll(bytes); }

/* Eight sizes for each doubling: at most an eighth is wasted, and like tensors share blocks. */
uint64_t noria_stash_block_bytes(uint64_t bytes) {
    uint64_t step = ((uint64_t)1 << group_of(bytes)) / 8;
    return noria_round_up(bytes, noria_max(step, noria_host_page_bytes()));
}

static void block_free(noria_stash *stash, stash_block *block) {
    if (block->pinned) {
        stash->ops.unpin(stash->device.self, block->data);
        stash->stats.pinned_bytes -= block->bytes;
    }
    noria_host_free(block->data, block->bytes);
    free(block);
}

void noria_stash_trim(noria_stash *stash, uint64_t idle_limit_bytes) {
    for (int group = 0; stash->idle_bytes > idle_limit_bytes;) {
        stash_block *block = stash->idle[group];
        if (!block) {
            group++;
            continue;
        }
        stash->idle[group] = block->next;
        stash->idle_bytes -= block->bytes;
        block_free(stash, block);
    }
}

/* Releasing a parcel is not enough to lower the process's memory. glibc keeps a freed tensor's
 * pages, and cannot fit the next aligned tensor of that size into the hole, so the heap grows as
 * if nothing had been parked. */
void noria_stash_trim_heap(noria_stash *stash) {
    uint64_t moved = stash->stats.bytes_spilled + stash->stats.bytes_read;
    uint64_t interval = noria_max(16 * NORIA_MIB, stash->peak_entry_bytes / 8);
    if (!stash->on_host || moved - stash->trimmed_at_bytes < interval) return;
    stash->trimmed_at_bytes = moved;
#ifdef __GLIBC__
    pthread_mutex_unlock(&stash->lock);
    (void)malloc_trim(0);
    pthread_mutex_lock(&stash->lock);
#endif
}

uint64_t noria_stash_vram_bytes(const noria_stash *stash) {
    if (stash->on_host) return 0;
    return stash->outbound_bytes + stash->lanes[STASH_KEYED].ahead_bytes +
           stash->lanes[STASH_STACKED].ahead_bytes;
}

void noria_stash_note_peaks(noria_stash *stash) {
    noria_stash_stats *stats = &stash->stats;
    stats->peak_ram_bytes = noria_max(stats->peak_ram_bytes, stash->used_bytes + stash->idle_bytes);
    stats->peak_vram_bytes = noria_max(stats->peak_vram_bytes, noria_stash_vram_bytes(stash));
    stash->peak_entry_bytes = noria_max(stash->peak_entry_bytes, stats->entry_bytes);
}

void noria_stash_charge(noria_stash *stash, uint64_t bytes) {
    stash->used_bytes += bytes;
    noria_stash_trim(stash, noria_less(stash->config.ram_bytes, stash->used_bytes));
    noria_stash_note_peaks(stash);
}

static stash_block *reuse(noria_stash *stash, uint64_t bytes) {
    stash_block **link = &stash->idle[group_of(bytes)];
    while (*link && (*link)->bytes != bytes) link = &(*link)->next;
    stash_block *block = *link;
    if (block) {
        *link = block->next;
        stash->idle_bytes -= bytes;
    }
    return block;
}

static noria_status make(noria_stash *stash, uint64_t bytes, stash_block **out, noria_error *err) {
    stash_block *block = malloc(sizeof *block);
    if (!block) return noria_fail_nomem(err);
    *block = (stash_block){.stash = stash, .bytes = bytes};
    noria_status status = noria_host_alloc(bytes, &block->data, err);
    if (status == NORIA_OK)
        *out = block;
    else
        free(block);
    return status;
}

noria_status noria_stash_block_take(noria_stash *stash, uint64_t bytes, bool charged,
                                    stash_block **out, noria_error *err) {
    bytes = noria_stash_block_bytes(bytes);
    *out = reuse(stash, bytes);
    if (charged) noria_stash_charge(stash, bytes);
    noria_status status = *out ? NORIA_OK : make(stash, bytes, out, err);
    if (status != NORIA_OK && charged) stash->used_bytes -= bytes;
    return status;
}

void noria_stash_block_give(noria_stash *stash, stash_block *block, bool charged) {
    if (charged) stash->used_bytes -= block->bytes;
    uint64_t room = noria_less(stash->config.ram_bytes, stash->used_bytes);
    if (stash->closing || block->bytes > room) {
        block_free(stash, block);
        return;
    }
    noria_stash_trim(stash, room - block->bytes);
    stash_block **list = &stash->idle[group_of(block->bytes)];
    block->next = *list;
    *list = block;
    stash->idle_bytes += block->bytes;
    noria_stash_note_peaks(stash);
}

void noria_stash_block_pin(noria_stash *stash, stash_block *block) {
    if (block->pin_tried) return;
    block->pin_tried = true;
    if (block->bytes > noria_less(stash->pin_limit_bytes, stash->stats.pinned_bytes)) return;
    stash->stats.pinned_bytes += block->bytes;
    pthread_mutex_unlock(&stash->lock);
    noria_status status = stash->ops.pin(stash->device.self, block->data, block->bytes, NULL);
    pthread_mutex_lock(&stash->lock);
    block->pinned = status == NORIA_OK;
    if (block->pinned) return;
    /* We have found the machine's limit. Pageable blocks are slower, but only for the workers. */
    stash->stats.pinned_bytes -= block->bytes;
    stash->pin_limit_bytes = stash->stats.pinned_bytes;
}
