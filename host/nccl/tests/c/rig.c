/* Runs the case that its argument names, or lists all. */
#define _GNU_SOURCE
#include "rig.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_CASES = 64, PATIENCE_SECONDS = 120 };

static struct {
    const char *name;
    void (*run)(void);
} cases[MAX_CASES];
static int case_count;

static struct {
    atomic_int alive, arrived, generation;
    ncclUniqueId id;
} *shared;
static int own_rank;

void add_case(const char *name, void (*run)(void)) {
    CHECK(case_count < MAX_CASES);
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

int main(int count, char **arguments) {
    alarm(PATIENCE_SECONDS);
    /* Ranks of one process that share a GPU need a hardware queue for each of their streams. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    for (int i = 0; i < case_count; i++) {
        if (count == 1) {
            puts(cases[i].name);
        } else if (strcmp(arguments[1], cases[i].name) == 0) {
            cases[i].run();
            return 0;
        }
    }
    return count > 1;
}

#ifdef ON_GPU
int use_gpu(int rank) {
    int count;
    CHECK(cudaGetDeviceCount(&count) == cudaSuccess && cudaSetDevice(rank % count) == cudaSuccess);
    return rank % count;
}

cudaStream_t new_stream(void) {
    cudaStream_t stream;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
    return stream;
}

bool synchronize(cudaStream_t stream) { return cudaStreamSynchronize(stream) == cudaSuccess; }

void destroy_stream(cudaStream_t stream) { CHECK(cudaStreamDestroy(stream) == cudaSuccess); }

static void copy(int *buffer, int *values, size_t count, bool is_to_device) {
    cudaStream_t stream = new_stream();
    CHECK(cudaMemcpyAsync(is_to_device ? buffer : values, is_to_device ? values : buffer,
                          count * sizeof(int), cudaMemcpyDefault, stream) == cudaSuccess);
    CHECK(synchronize(stream));
    destroy_stream(stream);
}
#else
ncclResult_t rankfoldEmulatedSetDevice(int ordinal);
ncclResult_t rankfoldEmulatedStreamCreate(cudaStream_t *stream);
ncclResult_t rankfoldEmulatedStreamSynchronize(cudaStream_t stream);
ncclResult_t rankfoldEmulatedCopy(void *buffer, void *host, size_t bytes, bool is_to_device);

int use_gpu(int rank) {
    OK(rankfoldEmulatedSetDevice(rank));
    return rank;
}

cudaStream_t new_stream(void) {
    cudaStream_t stream;
    OK(rankfoldEmulatedStreamCreate(&stream));
    return stream;
}

bool synchronize(cudaStream_t stream) {
    return rankfoldEmulatedStreamSynchronize(stream) == ncclSuccess;
}

void destroy_stream(cudaStream_t stream) { (void)stream; }

static void copy(int *buffer, int *values, size_t count, bool is_to_device) {
    OK(rankfoldEmulatedCopy(buffer, values, count * sizeof(int), is_to_device));
}
#endif

int *upload(const int *values, size_t count) {
    void *buffer;
    OK(ncclMemAlloc(&buffer, count * sizeof(int)));
    copy(buffer, (int *)values, count, true);
    return buffer;
}

void download(int *values, const int *buffer, size_t count) {
    copy((int *)buffer, values, count, false);
}

bool holds(const int *buffer, const int *values, size_t count) {
    int *found = malloc(count * sizeof(int));
    download(found, buffer, count);
    size_t same = 0;
    while (same < count && found[same] == values[same]) same++;
    if (same < count) fprintf(stderr, "element %zu is %d, not %d\n", same, found[same], values[same]);
    free(found);
    return same == count;
}

void in_processes(int world, void (*body)(int rank)) {
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared != MAP_FAILED);
    shared->alive = world;
    for (own_rank = 0; own_rank < world; own_rank++) {
        pid_t child = fork();
        CHECK(child >= 0);
        if (child == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            unsetenv("CUDA_DEVICE_MAX_CONNECTIONS");
            body(own_rank);
            exit(0);
        }
    }
    for (int status, left = world; left > 0; left--) {
        CHECK(wait(&status) > 0);
        CHECK(WIFEXITED(status) ? WEXITSTATUS(status) == 0 : WTERMSIG(status) == SIGKILL);
    }
}

void barrier(void) {
    int generation = shared->generation;
    shared->arrived++;
    while (shared->generation == generation) {
        int all = shared->alive;
        if (atomic_compare_exchange_strong(&shared->arrived, &all, 0)) shared->generation++;
        usleep(500);
    }
}

void die(void) {
    shared->alive--;
    raise(SIGKILL);
}

ncclUniqueId shared_id(void) {
    if (own_rank == 0) OK(ncclGetUniqueId(&shared->id));
    barrier();
    ncclUniqueId id = shared->id;
    barrier();
    return id;
}

ncclComm_t join(int rank, int world) {
    ncclComm_t comm;
    use_gpu(rank);
    OK(ncclCommInitRank(&comm, world, shared_id(), rank));
    return comm;
}

ncclResult_t poll_state(ncclComm_t comm, bool is_doomed) {
    for (ncclResult_t state;; usleep(1000)) {
        OK(ncclCommGetAsyncError(comm, &state));
        if (state != ncclInProgress && (state != ncclSuccess || !is_doomed)) return state;
    }
}
