/* Walks a large JSON object one member at a time.
 *
 * Jansson's tree takes up to a hundred times the bytes of its text, so it is only ever given one
 * member, and only after that has been measured. */
#ifndef NORIA_FORMATS_JSON_H
#define NORIA_FORMATS_JSON_H

#include <jansson.h>

#include "base/base.h"

/* A piece of a file's text that should be one JSON value. */
typedef struct {
    const char *path;
    const char *text; /* all of it, to say where a fault is */
    const char *begin;
    const char *end;
} noria_json;

typedef noria_status noria_json_visit(void *context, const char *key, noria_json value,
                                      noria_error *err);

/* Visits each member of an object. `what` names the object in messages. */
noria_status noria_json_walk(noria_json object, const char *what, noria_json_visit *visit,
                             void *context, noria_error *err);

/* The caller hands *out to json_decref(). */
noria_status noria_json_parse(noria_json value, json_t **out, noria_error *err);

/* The text of a string that holds no NUL, else NULL. */
const char *noria_json_string(const json_t *value);

#endif
