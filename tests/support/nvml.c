/* A stand-in for libnvidia-ml.so.1. GPU i draws 100 * (i + 1) W at 50 + 10 * i % utilisation.
 *
 * STANDIN_LACKS lists readings that are not supported: "counter", "power", "temperature".
 * While the file STANDIN_IDLE_FILE exists, power (but not the counter) falls to 10 W.
 * While the file STANDIN_LOST_FILE exists, GPU 1 has fallen off the bus.
 * STANDIN_MODEL is the GPUs' name. With STANDIN_CPU_W each shares a module with a CPU that draws so
 * much, as on a GH200: the counter and the module's power include it. STANDIN_LACKS may then list
 * "fields", for a driver that has no power by scope.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, INVALID = 2, UNSUPPORTED = 3, NOT_FOUND = 6, LOST = 15, COUNT = 4, MIG = 100 };
typedef unsigned long long u64;

static long number(void *device) { return (long)device - 1; }
static unsigned watts(void *device) { return 100 * (number(device) + 1); }
static unsigned cpu_watts(void) {
  const char *text = getenv("STANDIN_CPU_W");
  return text ? atoi(text) : 0;
}
static void uuid_of(long i, char *text) {
  sprintf(text, "GPU-%ld%ld%ld%ld%ld%ld%ld%ld-0000-0000-0000-000000000000", i, i, i, i, i, i, i, i);
}
static int lacks(void *device, const char *reading) {
  const char *list = getenv("STANDIN_LACKS");
  return number(device) == MIG || (list && strstr(list, reading));
}
static int answer(void *device, const char *reading) {
  const char *lost = getenv("STANDIN_LOST_FILE");
  if (number(device) == 1 && lost && !access(lost, F_OK)) return LOST;
  return lacks(device, reading) ? UNSUPPORTED : OK;
}

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "999.1"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = COUNT; return OK; }
int nvmlDeviceGetName(void *d, char *text, unsigned size) {
  const char *model = getenv("STANDIN_MODEL");
  strcpy(text, model ? model : "Stand-in");
  return OK;
}
int nvmlDeviceGetUUID(void *d, char *text, unsigned size) { uuid_of(number(d), text); return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned i, void **device) {
  *device = (void *)(i + 1L);
  return i < COUNT ? OK : INVALID;
}
int nvmlDeviceGetHandleByUUID(const char *wanted, void **device) {
  char uuid[96];
  if (!strncmp(wanted, "MIG-", 4)) { *device = (void *)(MIG + 1L); return OK; }
  for (long i = 0; i < COUNT; i++) {
    uuid_of(i, uuid);
    if (!strcmp(uuid, wanted)) { *device = (void *)(i + 1); return OK; }
  }
  return NOT_FOUND;
}
int nvmlDeviceGetTotalEnergyConsumption(void *d, u64 *millijoules) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *millijoules = (watts(d) + cpu_watts()) * (now.tv_sec * 1000ULL + now.tv_nsec / 1000000);
  return answer(d, "counter");
}
int nvmlDeviceGetPowerUsage(void *d, unsigned *milliwatts) {
  const char *idle = getenv("STANDIN_IDLE_FILE");
  *milliwatts = 1000 * (idle && !access(idle, F_OK) ? 10 : watts(d));
  return answer(d, "power");
}
struct field { unsigned id, scope; long long time, latency; unsigned type, status; u64 value; };
int nvmlDeviceGetFieldValues(void *d, int count, struct field *fields) {
  enum { POWER_AVERAGE = 185, SCOPE_GPU = 0, SCOPE_MODULE = 1, UNSIGNED_INT = 1 };
  for (struct field *f = fields; f < fields + count; f++) {
    int of_module = f->scope == SCOPE_MODULE && cpu_watts();
    int known = f->id == POWER_AVERAGE && (f->scope == SCOPE_GPU || of_module);
    f->type = UNSIGNED_INT;
    f->status = known ? answer(d, "power") : UNSUPPORTED;
    f->value = 1000 * (watts(d) + (of_module ? cpu_watts() : 0));
  }
  return answer(d, "fields");
}
int nvmlDeviceGetUtilizationRates(void *d, unsigned *rates) {
  rates[0] = 50 + 10 * number(d);
  rates[1] = 5;
  return answer(d, "utilization");
}
int nvmlDeviceGetTemperature(void *d, unsigned sensor, unsigned *celsius) {
  *celsius = 61;
  return answer(d, "temperature");
}
int nvmlDeviceGetClockInfo(void *d, unsigned kind, unsigned *mhz) { *mhz = 1410; return OK; }
int nvmlDeviceGetMemoryInfo(void *d, u64 *bytes) {
  bytes[0] = 8ULL << 30, bytes[1] = 5ULL << 30, bytes[2] = 3ULL << 30;
  return OK;
}
/* The older name only. GPU 1 is at its power cap; the others are merely idle. */
int nvmlDeviceGetCurrentClocksThrottleReasons(void *d, u64 *reasons) {
  *reasons = number(d) == 1 ? 0x4 : 0x1;
  return OK;
}
