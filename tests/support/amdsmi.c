/* A stand-in for libamd_smi.so, with one GPU that draws 250 W. Functions that are not here are
 * generated, and answer "not supported". STANDIN_TICK_UJ is the resolution that the counter claims.
 *
 * With STANDIN_SECOND_DIE there are four cards of two dies. Each even index reports 500 W for its
 * card, and each odd one answers what the variable says: "0", "N/A" or "error".
 * STANDIN_MODEL and STANDIN_DEVICE_ID are the market name and the PCI device id.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { OK = 0, UNSUPPORTED = 2, ABSENT = 0xFFFF };
struct asic_info {
  char market_name[256];
  uint32_t vendor_id;
  char vendor_name[256];
  uint32_t subvendor_id;
  uint64_t device_id;
};

static long number(void *gpu) { return (long)gpu - 1; }
static int two_dies(void) { return getenv("STANDIN_SECOND_DIE") != NULL; }
static unsigned watts(void *gpu) { return !two_dies() ? 250 : number(gpu) % 2 ? 0 : 500; }
static int answers(void *gpu, const char *how) {
  return !watts(gpu) && !strcmp(getenv("STANDIN_SECOND_DIE"), how);
}

int amdsmi_init(uint64_t flags) { return OK; }
int amdsmi_shut_down(void) { return OK; }
int amdsmi_get_socket_handles(uint32_t *count, void **out) {
  *count = two_dies() ? 8 : 1;
  for (long i = 0; out && i < *count; i++) out[i] = (void *)(i + 1);
  return OK;
}
int amdsmi_get_processor_handles(void *socket, uint32_t *count, void **out) {
  *count = 1;
  if (out) *out = socket;
  return OK;
}
/* GPU i is on PCI bus 0xc1 + i. */
int amdsmi_get_processor_handle_from_bdf(uint64_t address, void **out) {
  long i = (address >> 8 & 0xFF) - 0xC1;
  *out = (void *)(i + 1);
  return i >= 0 && i < (two_dies() ? 8 : 1) ? OK : UNSUPPORTED;
}
int amdsmi_get_gpu_device_uuid(void *gpu, unsigned *size, char *text) {
  sprintf(text, "5cff74a1-0000-1000-80aa-bbccddeeff%02ld", number(gpu));
  return OK;
}
int amdsmi_get_gpu_asic_info(void *gpu, struct asic_info *info) {
  const char *model = getenv("STANDIN_MODEL"), *id = getenv("STANDIN_DEVICE_ID");
  if (!model) return UNSUPPORTED;
  strcpy(info->market_name, model);
  info->device_id = id ? strtol(id, NULL, 16) : 0;
  return OK;
}
int amdsmi_get_energy_count(void *gpu, uint64_t *ticks, float *tick_uj, uint64_t *stamp) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *ticks = (now.tv_sec + now.tv_nsec / 1e9) * watts(gpu) * 1e6 / 15.25;
  *tick_uj = atof(getenv("STANDIN_TICK_UJ"));
  return answers(gpu, "error") ? UNSUPPORTED : OK;
}
int amdsmi_get_power_info(void *gpu, uint32_t *info) {
  info[2] = ABSENT; /* current_socket_power, which older cards lack */
  info[3] = answers(gpu, "N/A") ? ABSENT : watts(gpu); /* average_socket_power */
  return answers(gpu, "error") ? UNSUPPORTED : OK;
}
int amdsmi_get_gpu_activity(void *gpu, uint32_t *usage) {
  usage[0] = 80;
  return OK;
}
