/* A native Triton backend that replays an engine's CUDA graphs. It stands in for NVIDIA's TensorRT
 * backend, which no package holds.
 *
 * Each instance first runs its model's setup.py, which warms a lane and writes its handles to the
 * file $NATIVE_TABLE (see raw_lanes.py). No Python runs after that. $NATIVE_PYTHON is libpython.
 * The model has one input and one FP32 output, each with a fixed size for a row.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef uint64_t u64;
enum { FP32 = 11, FINAL = 1, RELEASE_ALL = 1, INTERNAL = 1, MOST_SIZES = 32, FIELDS = 9 };

/* Triton's wheel has no headers. Each call returns an error, or NULL. */
void *TRITONSERVER_ErrorNew(int, const char *);
void *TRITONBACKEND_ModelInstanceModel(void *, void **);
void *TRITONBACKEND_ModelRepository(void *, int *, const char **);
void *TRITONBACKEND_ModelInstanceSetState(void *, void *);
void *TRITONBACKEND_ModelInstanceState(void *, void **);
void *TRITONBACKEND_RequestInputByIndex(void *, uint32_t, void **);
void *TRITONBACKEND_RequestRelease(void *, uint32_t);
void *TRITONBACKEND_InputProperties(void *, const char **, int *, const int64_t **, uint32_t *,
                                    u64 *, uint32_t *);
void *TRITONBACKEND_InputBuffer(void *, uint32_t, const void **, u64 *, int *, int64_t *);
void *TRITONBACKEND_ResponseNew(void **, void *);
void *TRITONBACKEND_ResponseSend(void *, uint32_t, void *);
void *TRITONBACKEND_ResponseOutput(void *, void **, const char *, int, const int64_t *, uint32_t);
void *TRITONBACKEND_OutputBuffer(void *, void **, u64, int *, int64_t *);
void *TRITONBACKEND_ModelInstanceReportStatistics(void *, void *, _Bool, u64, u64, u64, u64);
void *TRITONBACKEND_ModelInstanceReportBatchStatistics(void *, u64, u64, u64, u64, u64);

typedef struct {
  char output_name[64];
  u64 context, stream;
  u64 input_device, input_host, input_row_bytes;
  u64 output_device, output_host, output_row_bytes;
  u64 rows[MOST_SIZES], graphs[MOST_SIZES];
} Lane;

/* From CUDA's driver. */
static int (*set_context)(u64);
static int (*upload)(u64, u64, u64, u64);
static int (*download)(u64, u64, u64, u64);
static int (*launch)(u64, u64);
static int (*synchronize)(u64);

static u64 now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

/* Runs the setup.py of the instance's model, and returns whether that worked. */
static int run_setup(void *instance) {
  static void *python;
  if (!python) {
    if (!(python = dlopen(getenv("NATIVE_PYTHON"), RTLD_NOW | RTLD_GLOBAL))) return 0;
    ((void (*)(int))dlsym(python, "Py_InitializeEx"))(0);
    ((void *(*)(void))dlsym(python, "PyEval_SaveThread"))();
  }
  void *model;
  const char *folder;
  char code[4096];
  TRITONBACKEND_ModelInstanceModel(instance, &model);
  TRITONBACKEND_ModelRepository(model, &(int){0}, &folder);
  snprintf(code, sizeof code, "exec(open('%s/setup.py').read())", folder);
  int lock = ((int (*)(void))dlsym(python, "PyGILState_Ensure"))();
  int failed = ((int (*)(const char *))dlsym(python, "PyRun_SimpleString"))(code);
  ((void (*)(int))dlsym(python, "PyGILState_Release"))(lock);
  return !failed;
}

/* Fills the lane from the table, and returns whether that worked. */
static int read_table(Lane *lane) {
  FILE *table = fopen(getenv("NATIVE_TABLE"), "r");
  if (!table) return 0;
  int fields = fscanf(table, "%63s %lu %lu %lu %lu %lu %lu %lu %lu", lane->output_name,
                      &lane->context, &lane->stream, &lane->input_device, &lane->input_host,
                      &lane->input_row_bytes, &lane->output_device, &lane->output_host,
                      &lane->output_row_bytes);
  for (int size = 0; size < MOST_SIZES; size++)
    if (fscanf(table, "%lu %lu", &lane->rows[size], &lane->graphs[size]) != 2) break;
  fclose(table);
  return fields == FIELDS;
}

void *TRITONBACKEND_ModelInstanceInitialize(void *instance) {
  static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
  Lane *lane = calloc(1, sizeof *lane);
  pthread_mutex_lock(&one_at_a_time);
  int is_ready = run_setup(instance) && read_table(lane);
  pthread_mutex_unlock(&one_at_a_time);
  if (!is_ready) return TRITONSERVER_ErrorNew(INTERNAL, "the setup failed");

  void *cuda = dlopen("libcuda.so.1", RTLD_NOW);
  set_context = dlsym(cuda, "cuCtxSetCurrent");
  upload = dlsym(cuda, "cuMemcpyHtoDAsync_v2");
  download = dlsym(cuda, "cuMemcpyDtoHAsync_v2");
  launch = dlsym(cuda, "cuGraphLaunch");
  synchronize = dlsym(cuda, "cuStreamSynchronize");
  return TRITONBACKEND_ModelInstanceSetState(instance, lane);
}

/* Gathers a request's input in pinned memory, as NVIDIA's backend does, and uploads it from there.
 * Returns its rows. */
static u64 upload_input(Lane *lane, void *request, u64 first_row) {
  void *input;
  uint32_t pieces;
  u64 bytes, start = first_row * lane->input_row_bytes;
  TRITONBACKEND_RequestInputByIndex(request, 0, &input);
  TRITONBACKEND_InputProperties(input, NULL, NULL, NULL, NULL, &bytes, &pieces);
  char *place = (char *)lane->input_host + start;
  for (uint32_t index = 0; index < pieces; index++) {
    const void *piece;
    u64 size = bytes;
    TRITONBACKEND_InputBuffer(input, index, &piece, &size, &(int){0}, &(int64_t){0});
    memcpy(place, piece, size);
    place += size;
  }
  upload(lane->input_device + start, lane->input_host + start, bytes, lane->stream);
  return bytes / lane->input_row_bytes;
}

static void respond(Lane *lane, void *request, u64 first_row, u64 rows) {
  void *response, *output, *buffer;
  u64 bytes = rows * lane->output_row_bytes;
  int64_t shape[] = {rows, lane->output_row_bytes / sizeof(float)};
  TRITONBACKEND_ResponseNew(&response, request);
  TRITONBACKEND_ResponseOutput(response, &output, lane->output_name, FP32, shape, 2);
  TRITONBACKEND_OutputBuffer(output, &buffer, bytes, &(int){0}, &(int64_t){0});
  memcpy(buffer, (char *)lane->output_host + first_row * lane->output_row_bytes, bytes);
  TRITONBACKEND_ResponseSend(response, FINAL, NULL);
}

void *TRITONBACKEND_ModelInstanceExecute(void *instance, void **requests, uint32_t count) {
  Lane *lane;
  TRITONBACKEND_ModelInstanceState(instance, (void **)&lane);
  set_context(lane->context);
  u64 rows[count], all_rows = 0, began = now();
  for (uint32_t index = 0; index < count; index++) {
    rows[index] = upload_input(lane, requests[index], all_rows);
    all_rows += rows[index];
  }
  int size = 0;
  while (lane->rows[size] < all_rows) size++;
  launch(lane->graphs[size], lane->stream);
  download(lane->output_host, lane->output_device, all_rows * lane->output_row_bytes, lane->stream);
  if (synchronize(lane->stream)) return TRITONSERVER_ErrorNew(INTERNAL, "the run failed");

  u64 ended = now(), first_row = 0;
  TRITONBACKEND_ModelInstanceReportBatchStatistics(instance, all_rows, began, began, ended, ended);
  for (uint32_t index = 0; index < count; index++) {
    void *request = requests[index];
    respond(lane, request, first_row, rows[index]);
    first_row += rows[index];
    TRITONBACKEND_ModelInstanceReportStatistics(instance, request, 1, began, began, ended, ended);
    TRITONBACKEND_RequestRelease(request, RELEASE_ALL);
  }
  return NULL;
}
