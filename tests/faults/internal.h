/* What the parts of the fault library share. */
#ifndef FAULTS_INTERNAL_H
#define FAULTS_INTERNAL_H

#include "faults/faults.h"

typedef void (*any_function)(void);

/* For the import `name`, its stand-in or else the real function; NULL if it has no stand-in. */
any_function calls_find(const char *name, bool stand_in);

void *ledger_add_block(void *block); /* returns `block`, which may be NULL */
void ledger_remove_block(void *block);
void ledger_clear_blocks(void);
void ledger_add_mapped(int64_t bytes);
void ledger_add_threads(int64_t count);

#endif
