/* Times each call that a model in TVM's VM makes. A call's site is its function and its place there, which
 * tells the calls of one kernel apart, however branches and loops order them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "agent.h"
#include "ffi.h"

enum { MOST_SPANS = 20000 };

typedef struct {
  const char *function, *callee;
  size_t place, calls;
  double seconds;
} Site;

typedef struct {
  size_t site, calls_made;
  double started;
} Frame;

typedef struct {
  size_t site;
  double start, seconds;
} Span;

static Site* sites;
static Frame* frames; /* The first is that of the model's entry. */
static Span* spans;   /* These are of the last call of the model. */
static size_t site_count, last_site, depth, frame_room, span_count;
static bool is_running;
static TVMFFIObjectHandle synchronize;
static DLDevice device;

static void* checked(void* memory) {
  if (memory != NULL) return memory;
  note_out_of_memory();
  fail("out of memory for the profile");
}

/* The search starts after the last site, where it mostly ends too. */
static size_t site_of(const char* function, size_t place, TVMFFIByteArray callee) {
  for (size_t tried = 0; tried < site_count; tried++) {
    const Site* site = &sites[last_site = (last_site + 1) % site_count];
    if (site->place == place && strncmp(site->callee, callee.data, callee.size) == 0 &&
        site->callee[callee.size] == '\0' && strcmp(site->function, function) == 0) {
      return last_site;
    }
  }
  sites = checked(realloc(sites, (site_count + 1) * sizeof *sites));
  sites[site_count] = (Site){function, checked(strndup(callee.data, callee.size)), place, 0, 0};
  return last_site = site_count++;
}

static void push(size_t site) {
  if (depth == frame_room) frames = checked(realloc(frames, ++frame_room * sizeof *frames));
  frames[depth++] = (Frame){site, 0, now()};
}

static int wait_for_device(void) {
  if (device.device_type == kDLCPU) return 0;
  TVMFFIAny stream[] = {{.type_index = kTVMFFIDevice, .v_device = device}, {.type_index = kTVMFFIInt}};
  return ffi.TVMFFIFunctionCall(synchronize, stream, COUNT(stream), &(TVMFFIAny){.type_index = kTVMFFINone});
}

/* This is the VM's instrument. It is given the function, its name, and whether the call is still to come. */
static int stopwatch(void* self, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  static const char kOwn[] = "vm.builtin.";
  TVMFFIByteArray name;
  if (count < 3 || !bytes_of(&arguments[1], &name)) return raise_error("not called as a VM's instrument");
  if (!is_running || (name.size >= strlen(kOwn) && memcmp(name.data, kOwn, strlen(kOwn)) == 0)) return 0;
  if (wait_for_device() != 0) return RAISED;
  Frame* top = &frames[depth - 1];
  if (arguments[2].v_int64) {
    push(site_of(depth == 1 ? "" : sites[top->site].callee, top->calls_made++, name));
    return 0;
  }
  double seconds = now() - top->started;
  sites[top->site].seconds += seconds;
  sites[top->site].calls++;
  if (span_count < MOST_SPANS) spans[span_count++] = (Span){top->site, top->started - frames->started, seconds};
  depth--;
  return 0;
}

/* A function cannot be passed over RPC, so the VM is given this one's name, and a device's type and index. */
static int make_stopwatch(void* self, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  if (count != 2) return raise_error("make_stopwatch takes a device's type and index");
  device = (DLDevice){(DLDeviceType)arguments[0].v_int64, (int32_t)arguments[1].v_int64};
  synchronize = global("runtime.Device_StreamSync");
  spans = checked(realloc(spans, MOST_SPANS * sizeof *spans));
  *result = function_of(stopwatch);
  return 0;
}

/* TVM's timer calls this before each call of the model but the one that warms up. */
static int start_stopwatch(void* self, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  stop_varying_placement();
  is_running = true;
  depth = span_count = 0;
  push(0);
  return 0;
}

/* Stops and resets it. Gives a line for each site and then for each span, with tabs between the fields. */
static int read_stopwatch(void* self, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  char* text;
  size_t size;
  FILE* stream = checked(open_memstream(&text, &size));
  for (Site* site = sites; site < sites + site_count; site++) {
    fprintf(stream, "site\t%s\t%zu\t%s\t%zu\t%.9f\n", site->function, site->place, site->callee, site->calls,
            site->seconds);
    site->seconds = 0;
    site->calls = 0;
  }
  for (const Span* span = spans; span < spans + span_count; span++) {
    fprintf(stream, "span\t%zu\t%.9f\t%.9f\n", span->site, span->start, span->seconds);
  }
  is_running = false;
  if (fclose(stream) != 0) return raise_out_of_memory("out of memory for the profile");
  int status = ffi.TVMFFIStringFromByteArray(&(TVMFFIByteArray){text, size}, result);
  free(text);
  return status;
}

void publish_stopwatch(void) {
  publish("farm.make_stopwatch", make_stopwatch);
  publish("farm.start_stopwatch", start_stopwatch);
  publish("farm.read_stopwatch", read_stopwatch);
}
