/* What the cases share: checks, device memory, and ranks as processes. With ON_GPU they run on CUDA's
 * runtime, and otherwise on the emulator. */
#pragma once

#include <nccl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                              \
    do {                                                                              \
        if (!(condition)) {                                                           \
            fprintf(stderr, "%s:%d: %s is false. The last error is \"%s\"\n", __FILE__, \
                    __LINE__, #condition, ncclGetLastError(NULL));                    \
            _Exit(1);                                                                 \
        }                                                                             \
    } while (0)
#define OK(call) CHECK((call) == ncclSuccess)
/* The call gives that code, and the last error has those words. */
#define FAILS(call, code, words) CHECK((call) == (code) && strstr(ncclGetLastError(NULL), words))

/* Declares a case, which `main` finds by its name. */
#define CASE(name)                                                                     \
    static void name(void);                                                            \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); } \
    static void name(void)
void add_case(const char *name, void (*run)(void));

/* Makes the GPU for a rank current, and gives its ordinal. */
int use_gpu(int rank);
/* Both are for the current GPU. */
cudaStream_t new_stream(void);
bool synchronize(cudaStream_t stream);
void destroy_stream(cudaStream_t stream);

/* Neither waits for a stream. */
int *upload(const int *values, size_t count);
void download(int *values, const int *buffer, size_t count);
#define INTS(...) (const int[]){__VA_ARGS__}, sizeof((const int[]){__VA_ARGS__}) / sizeof(int)
bool holds(const int *buffer, const int *values, size_t count);

/* Runs `body` for each rank in a process of its own, which must end well or be killed. */
void in_processes(int world, void (*body)(int rank));
/* Waits for those of them that are alive. */
void barrier(void);
void die(void);
/* All of them get the same new id. */
ncclUniqueId shared_id(void);
ncclComm_t join(int rank, int world);

/* Polls until the communicator is neither in progress nor, if `is_doomed`, well. */
ncclResult_t poll_state(ncclComm_t comm, bool is_doomed);
