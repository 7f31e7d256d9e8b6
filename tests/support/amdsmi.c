/* A stand-in for libamd_smi.so, with one GPU that draws 250 W. Functions that are not here are
 * generated, and answer "not supported". STANDIN_TICK_UJ is the resolution that the counter claims.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

int amdsmi_init(uint64_t flags) { return 0; }
int amdsmi_shut_down(void) { return 0; }
int amdsmi_get_socket_handles(uint32_t *count, void **out) {
  *count = 1;
  if (out) *out = (void *)1;
  return 0;
}
int amdsmi_get_processor_handles(void *socket, uint32_t *count, void **out) {
  return amdsmi_get_socket_handles(count, out);
}
int amdsmi_get_gpu_device_uuid(void *gpu, unsigned *size, char *text) {
  strcpy(text, "5cff74a1-0000-1000-80aa-bbccddeeff00");
  return 0;
}
int amdsmi_get_energy_count(void *gpu, uint64_t *ticks, float *tick_uj, uint64_t *stamp) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *ticks = (now.tv_sec + now.tv_nsec / 1e9) * 250e6 / 15.25;
  *tick_uj = atof(getenv("STANDIN_TICK_UJ"));
  return 0;
}
int amdsmi_get_power_info(void *gpu, uint32_t *info) {
  info[2] = 0xFFFF; /* current_socket_power, which older cards lack */
  info[3] = 250;    /* average_socket_power */
  return 0;
}
int amdsmi_get_gpu_activity(void *gpu, uint32_t *usage) {
  usage[0] = 80;
  return 0;
}
