/* A process for each rank, as PyTorch and vLLM run. */
#include <unistd.h>

#include "rig.h"

static void assert_sum(ncclComm_t comm, int own, int sum) {
    int *value = upload(INTS(own));
    OK(ncclAllReduce(value, value, 1, ncclInt32, ncclSum, comm, NULL));
    CHECK(synchronize(NULL) && holds(value, INTS(sum)));
    OK(ncclMemFree(value));
}

static void split_and_end(int rank) {
    ncclComm_t whole = join(rank, 4), part;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.maxCTAs = 2;
    OK(ncclCommSplit(whole, rank % 2, 0, &part, &config));
    assert_sum(whole, 1 << rank, 15);

    /* Finalizing waits for a late peer, and a part outlives the whole. */
    int *value = upload(INTS(rank));
    if (rank == 3) usleep(700000);
    OK(ncclAllReduce(value, value, 1, ncclInt32, ncclMax, whole, new_stream()));
    OK(ncclCommFinalize(whole));
    CHECK(holds(value, INTS(3)));
    FAILS(ncclBcast(value, 1, ncclInt32, 0, whole, NULL), ncclInvalidUsage, "finalized");
    OK(ncclCommDestroy(whole));
    assert_sum(part, 1 << rank, 5 << rank % 2);
    OK(ncclCommAbort(part));
}

CASE(processes_join_split_and_end) { in_processes(4, split_and_end); }

static void without_blocking(int rank) {
    ncclComm_t comm, part;
    ncclResult_t state;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    use_gpu(rank);
    /* Its peer never comes. */
    ncclUniqueId lone, id = shared_id();
    OK(ncclGetUniqueId(&lone));
    CHECK(ncclCommInitRankConfig(&comm, 2, lone, 0, &config) == ncclInProgress);
    OK(ncclCommAbort(comm));

    if (rank == 1) barrier();
    CHECK(ncclCommInitRankScalable(&comm, 2, rank, 1, &id, &config) == ncclInProgress);
    if (rank == 0) {
        CHECK(ncclCommGetAsyncError(comm, &state) == ncclSuccess && state == ncclInProgress);
        FAILS(ncclBcast(NULL, 0, ncclInt8, 0, comm, NULL), ncclInvalidArgument, "in progress");
        barrier();
    }
    OK(poll_state(comm, false));
    CHECK(ncclCommSplit(comm, 0, -rank, &part, NULL) == ncclInProgress);
    CHECK(poll_state(comm, false) == ncclSuccess && poll_state(part, false) == ncclSuccess);
    assert_sum(part, 1 + rank, 3);

    int *value = upload(INTS(1 + rank));
    if (rank == 1) barrier();
    OK(ncclAllReduce(value, value, 1, ncclInt32, ncclSum, comm, new_stream()));
    state = ncclCommFinalize(comm);
    CHECK(state == ncclInProgress || (rank == 1 && state == ncclSuccess));
    if (rank == 0) barrier();
    CHECK(poll_state(comm, false) == ncclSuccess && holds(value, INTS(3)));
    CHECK(ncclCommDestroy(comm) == ncclSuccess && ncclCommDestroy(part) == ncclSuccess);

    config.maxCTAs = 1 + rank;
    CHECK(ncclCommInitRankConfig(&comm, 2, shared_id(), rank, &config) == ncclInProgress);
    FAILS(poll_state(comm, false), ncclInvalidUsage, "max_blocks");
    OK(ncclCommDestroy(comm));
}

CASE(a_communicator_need_not_block) { in_processes(2, without_blocking); }

/* The launcher's variables ask for an id for several machines. */
static void on_two_machines(int rank) {
    const char *variables[][2] = {
        {"RANKFOLD_HOSTID", rank < 2 ? "a" : "b"}, {"NCCL_HOSTID", (const char *[]){"0", "1", "2", "3"}[rank]},
        {"NCCL_SOCKET_IFNAME", "lo"}, {"NCCL_IB_DISABLE", "1"}, {"NCCL_RAS_ENABLE", "0"},
        {"NCCL_NET_PLUGIN", "none"}, {"RANK", "0"}, {"WORLD_SIZE", "4"}, {"LOCAL_WORLD_SIZE", "2"},
    };
    for (size_t i = 0; i < sizeof variables / sizeof *variables; i++) {
        setenv(variables[i][0], variables[i][1], 1);
    }
    ncclComm_t comm = join(rank, 4), part;
    assert_sum(comm, 1 << rank, 15);
    /* The bits of 1.0f, and of 4.0f. */
    int *real = upload(INTS(0x3F800000)), *value = upload(INTS(rank));
    cudaStream_t stream = new_stream();
    OK(ncclAllReduce(real, real, 1, ncclFloat32, ncclSum, comm, new_stream()));
    if (rank == 1) OK(ncclSend(value, 1, ncclInt32, 2, comm, stream));
    if (rank == 2) OK(ncclRecv(value, 1, ncclInt32, 1, comm, stream));
    OK(ncclCommSplit(comm, rank % 2, 0, &part, NULL));
    CHECK(holds(real, INTS(0x40800000)) && holds(value, INTS(rank == 2 ? 1 : rank)));
    assert_sum(part, 1 << rank, 5 << rank % 2);
    CHECK(ncclCommDestroy(part) == ncclSuccess && ncclCommDestroy(comm) == ncclSuccess);
}

CASE(two_machines_reduce_send_and_split) { in_processes(4, on_two_machines); }
