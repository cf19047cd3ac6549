/* Runs a script again and again, with the first, second, third... call of one kind failing. */
#ifndef FAULTS_SWEEP_H
#define FAULTS_SWEEP_H

#include "faults/devices.h"
#include "faults/faults.h"

/* Each N is tried twice. First the fault strikes once, and the call that it fails must work when it
 * is repeated. Then it lasts: until calls have failed twice, or for odd N while the script gives up
 * and closes. Nothing may leak or hang, and the fault must have struck in at least `least` places.
 */
void sweep(void (*script)(device_kind), device_kind device, fault_kind kind, uint64_t least);

/* For scripts: repeats `call`, which reports to `err`, until it works. Returns false from the
 * calling function if the script is to give up. Outside a sweep, no failure is tolerated. */
#define SURVIVE(call)                                                                              \
    do {                                                                                           \
        noria_error error_ = {0};                                                                  \
        noria_error *err = &error_;                                                                \
        int tries_ = 0;                                                                            \
        for (noria_status status_; (status_ = (call)) != NORIA_OK; error_ = (noria_error){0})      \
            if (!sweep_goes_on(#call, status_, err, ++tries_)) return false;                       \
    } while (0)

bool sweep_goes_on(const char *call, noria_status status, const noria_error *err, int tries);

/* Fails the test, saying which fault led there, unless `holds`. */
void sweep_require(bool holds, const char *what);

#endif
