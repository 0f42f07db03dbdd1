/* Ranks that die, stay away or disagree. */
#include <pthread.h>
#include <unistd.h>

#include "rig.h"

static int watchdog_gpu;

/* Polls and then aborts, as PyTorch's does, and is slower at that than a trap without a delay. */
static void *watchdog(void *comm) {
    use_gpu(watchdog_gpu);
    FAILS(poll_state(comm, true), ncclRemoteError, "rank 2");
    usleep(1500000);
    OK(ncclCommAbort(comm));
    return NULL;
}

static void outlive_a_peer(int rank) {
    ncclComm_t comm = join(rank, 3);
    barrier();
    if (rank == 2) die();
    int *value = upload(INTS(1 + rank));
    pthread_t thread;
    OK(ncclAllReduce(value, value, 1, ncclInt32, ncclSum, comm, NULL));
    watchdog_gpu = rank;
    CHECK(pthread_create(&thread, NULL, watchdog, comm) == 0);
    CHECK(synchronize(NULL) && pthread_join(thread, NULL) == 0 && holds(value, INTS(-1)));

    comm = join(rank, 2), value = upload(INTS(1 + rank));
    OK(ncclAllReduce(value, value, 1, ncclInt32, ncclSum, comm, NULL));
    CHECK(synchronize(NULL) && holds(value, INTS(3)));
    OK(ncclCommDestroy(comm));
}

CASE(a_watchdog_that_aborts_keeps_the_context) { in_processes(3, outlive_a_peer); }

static void disagree(int rank) {
    setenv("RANKFOLD_TRAP_DELAY", "0.2", 1);
    ncclComm_t comm = join(rank, 2);
    int *values = upload(INTS(1, 2));
    OK(ncclAllReduce(values, values, 1 + rank, ncclInt32, ncclSum, comm, NULL));
    /* Nor does an end whose result nobody reads hide it. */
    if (rank == 1) FAILS(ncclCommDestroy(comm), ncclInvalidUsage, "length");
    CHECK(!synchronize(NULL));
    if (rank == 0) FAILS(poll_state(comm, true), ncclInvalidUsage, "length");
}

CASE(a_caller_that_never_polls_sees_its_own_wait_fail) { in_processes(2, disagree); }

static void stay_away(int rank) {
    ncclComm_t patient = join(rank, 2);
    setenv("RANKFOLD_TIMEOUT", "3", 1);
    barrier();
    ncclComm_t hasty = join(rank, 2);
    if (rank == 0) {
        int *value = upload(INTS(1));
        OK(ncclRecv(value, 1, ncclInt32, 1, patient, NULL));
        OK(ncclCommAbort(patient));
        CHECK(synchronize(NULL) && holds(value, INTS(-1)));
        OK(ncclRecv(value, 1, ncclInt32, 1, hasty, NULL));
        FAILS(ncclCommFinalize(hasty), ncclRemoteError, "3s");
        OK(ncclCommDestroy(hasty));
        CHECK(synchronize(NULL));
    }
    barrier();
}

CASE(an_abort_or_the_deadline_ends_a_wait_for_a_live_peer) { in_processes(2, stay_away); }

static void broadcast_to_nobody(int rank) {
    for (int lacks_a_result = 0; lacks_a_result < 2; lacks_a_result++) {
        ncclComm_t comm = join(rank, 2);
        int *value = upload(INTS(7)), *sum = upload(INTS(1));
        OK(ncclAllReduce(sum, sum, 1, ncclInt32, ncclSum, comm, NULL));
        if (rank == 0) {
            if (lacks_a_result) OK(ncclAllReduce(sum, sum, 1, ncclInt32, ncclSum, comm, NULL));
            OK(ncclBcast(value, 1, ncclInt32, 0, comm, new_stream()));
            OK(ncclBcast(value, 1, ncclInt32, 0, comm, NULL));
            CHECK(ncclCommFinalize(comm) == (lacks_a_result ? ncclRemoteError : ncclSuccess));
        }
        OK(ncclCommDestroy(comm));
        CHECK(synchronize(NULL) && holds(value, INTS(7)));
        CHECK(holds(sum, INTS(rank == 0 && lacks_a_result ? -1 : 2)));
    }
}

CASE(a_root_can_end_with_broadcasts_that_nobody_receives) { in_processes(2, broadcast_to_nobody); }
