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
    ncclComm_t comm = join(rank, 2), bystander = join(rank, 2);
    int *values = upload(INTS(1, 2));
    OK(ncclAllReduce(values, values, 1 + rank, ncclInt32, ncclSum, comm, NULL));
    /* Nor does an end whose result nobody reads hide it. */
    if (rank == 1) FAILS(ncclCommDestroy(comm), ncclInvalidUsage, "length");
    CHECK(!synchronize(NULL));
    if (rank == 0) FAILS(poll_state(comm, true), ncclInvalidUsage, "length");
    /* The trap has ended a real context, and an end must not wait for that. */
    ncclResult_t code = ncclCommDestroy(bystander);
    CHECK(code == ncclSuccess || code == ncclUnhandledCudaError);
}

CASE(a_caller_that_never_polls_sees_its_own_wait_fail) { in_processes(2, disagree); }

static void *wait_for_stream(void *rank) {
    use_gpu((int)(size_t)rank);
    CHECK(synchronize(NULL));
    return NULL;
}

/* Its wait must succeed. The emulator runs only while a thread waits. */
static pthread_t start_waiter(int rank) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, wait_for_stream, (void *)(size_t)rank) == 0);
    return thread;
}

static void learn_from_a_group(int rank) {
    ncclComm_t comm = join(rank, 2);
    int *values = upload(INTS(1, 2));
    OK(ncclAllReduce(values, values, 1 + rank, ncclInt32, ncclSum, comm, NULL));
    pthread_t waiter = start_waiter(rank);
    ncclResult_t code = ncclSuccess;
    for (int call = 0; call < 100 && code == ncclSuccess; call++) {
        OK(ncclGroupStart());
        OK(ncclAllReduce(values, values, 1 + rank, ncclInt32, ncclSum, comm, NULL));
        code = ncclGroupEnd();
        usleep(200000);
    }
    CHECK(code == ncclInvalidUsage);
    OK(ncclCommDestroy(comm));
    CHECK(pthread_join(waiter, NULL) == 0);
}

CASE(a_failure_that_a_group_reports_lets_a_destroy_keep_the_context) { in_processes(2, learn_from_a_group); }

static void abort_the_failed_one_last(int rank) {
    setenv("RANKFOLD_TRAP_DELAY", "4", 1);
    ncclComm_t comms[3];
    for (int at = 0; at < 3; at++) comms[at] = join(rank, 2);
    int *values = upload(INTS(1, 2));
    for (int at = 0; at < 3; at++) OK(ncclAllReduce(values, values, 1 + rank, ncclInt32, ncclSum, comms[at], NULL));
    pthread_t waiter = start_waiter(rank);
    FAILS(poll_state(comms[0], true), ncclInvalidUsage, "length");
    for (int at = 2; at >= 0; at--) OK(ncclCommAbort(comms[at]));
    CHECK(pthread_join(waiter, NULL) == 0);
}

CASE(aborts_of_calls_behind_a_failed_one_do_not_wait_for_its_trap) { in_processes(2, abort_the_failed_one_last); }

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
