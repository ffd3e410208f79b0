/* Steps through the updates on standard input, and writes each forecast and status. It fails if a step allocates. */
#include <stdio.h>
#include <stdlib.h>

#include "mine.h"

void* __libc_malloc(size_t size);
void* __libc_memalign(size_t alignment, size_t size);
static volatile long allocations;

void* malloc(size_t size) { return ++allocations, __libc_malloc(size); }
void* aligned_alloc(size_t alignment, size_t size) { return ++allocations, __libc_memalign(alignment, size); }

int main(void) {
  const char* horizons[MINE_HORIZONS] = MINE_HORIZON_NAMES;
  mine_stream* stream = mine_open();
  mine_update update;
  if (!allocations) return 2;
  while (fread(&update, sizeof update, 1, stdin)) {
    mine_forecast forecast;
    const long before = allocations;
    if (update.ts < 0) mine_reset(stream);
    const float status = mine_step(stream, &update, &forecast);
    if (allocations != before) return 1;
    fwrite(&forecast, sizeof forecast, 1, stdout), fwrite(&status, sizeof status, 1, stdout);
  }
  fprintf(stderr, "%s %d", horizons[0], mine_warnings(stream));
  mine_close(stream);
  return 0;
}
