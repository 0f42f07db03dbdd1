/* Bad arguments and settings, and what is not supported. */
#include "rig.h"

/* As NVIDIA's header has them. */
ncclResult_t ncclCommShrink(ncclComm_t, int *, int, ncclComm_t *, ncclConfig_t *, int);
ncclResult_t ncclCommWindowRegister(ncclComm_t, void *, size_t, void **, int);
ncclResult_t ncclGroupSimulateEnd(void *);
ncclResult_t pncclGetVersion(int *);

#define REFUSED(call, words) FAILS(call, ncclInvalidArgument, words)

static ncclResult_t join_alone(ncclComm_t *comm, ncclConfig_t *config) {
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    return ncclCommInitRankConfig(comm, 1, id, 0, config);
}

CASE(bad_arguments_are_named) {
    int version, *value = upload(INTS(1, 2));
    CHECK(pncclGetVersion(&version) == ncclSuccess && version == NCCL_VERSION_CODE);
    CHECK(strstr(ncclGetErrorString(ncclInProgress), "in progress"));
    CHECK(strstr(ncclGetErrorString(-1), "unknown") && strstr(ncclGetErrorString(99), "unknown"));
    REFUSED(ncclGetVersion(NULL), "`version` is null");
    REFUSED(ncclGetUniqueId(NULL), "null");
    REFUSED(ncclMemAlloc(NULL, 1), "null");
    REFUSED(ncclMemFree(value + 1), "ncclMemAlloc");
    OK(ncclMemFree(NULL));

    ncclComm_t comm, part;
    ncclUniqueId id = {{0}};
    REFUSED(ncclCommInitRank(&comm, 1, id, 0), "all zeros");
    OK(ncclGetUniqueId(&id));
    REFUSED(ncclCommInitRank(NULL, 1, id, 0), "null");
    REFUSED(ncclCommInitRank(&comm, 0, id, 0), "`nranks` is 0");
    REFUSED(ncclCommInitRank(&comm, 2, id, 2), "`rank` is 2");
    REFUSED(ncclCommInitRank(&comm, 65, id, 0), "65");
    CHECK(comm == NULL);
    REFUSED(ncclCommInitRankScalable(&comm, 1, 0, 1, NULL, NULL), "null");
    REFUSED(ncclCommInitAll(&comm, 1, (int[]){-1}), "-1");
    REFUSED(ncclCommInitAll(&comm, 1, (int[]){999}), "999");
    REFUSED(join_alone(&comm, &(ncclConfig_t){0}), "NCCL_CONFIG_INITIALIZER");
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 2;
    REFUSED(join_alone(&comm, &config), "`blocking` is 2");
    /* An old release's is shorter, and what lies behind it is not read. */
    config.blocking = 1, config.size = 48, config.commName = (const char *)1;
    OK(join_alone(&comm, &config));

    ncclRedOp_t op;
    REFUSED(ncclAllReduce(NULL, value, 1, ncclInt32, ncclSum, comm, NULL), "`input`");
    REFUSED(ncclAllReduce(value, value, 1, ncclNumTypes, ncclSum, comm, NULL), "`datatype` is 12");
    REFUSED(ncclAllReduce(value, value, 1, ncclInt32, -1, comm, NULL), "`op` is -1");
    REFUSED(ncclAllReduce(value, value, -1, ncclInt32, ncclSum, comm, NULL), "");
    REFUSED(ncclBcast(value, 1, ncclInt32, 1, comm, NULL), "`root` is 1");
    REFUSED(ncclRecv(value, 1, ncclInt32, -1, comm, NULL), "`peer` is -1");
    REFUSED(ncclCommSplit(comm, -2, 0, &part, NULL), "`color` is -2");
    REFUSED(ncclCommGetAsyncError(comm, NULL), "null");
    REFUSED(ncclRedOpCreatePreMulSum(&op, NULL, ncclInt32, 0, comm), "null");
    REFUSED(ncclRedOpCreatePreMulSum(&op, value, ncclInt32, 2, comm), "`residence` is 2");
    OK(ncclRedOpCreatePreMulSum(&op, value, ncclInt32, ncclScalarDevice, comm));
    REFUSED(ncclAllReduce(value + 1, value + 1, 1, ncclFloat32, op, comm, NULL), "the operator's");
    REFUSED(ncclRedOpDestroy(ncclSum, comm), "`op` is 0");
    OK(ncclAllReduce(value, value + 1, 1, ncclInt32, ncclSum, comm, NULL));
    OK(ncclCommDestroy(comm));
    CHECK(holds(value, INTS(1, 1)));

    CHECK(!ncclCommDestroy(NULL) && !ncclCommAbort(NULL) && !ncclCommFinalize(NULL));
    REFUSED(ncclCommCount(NULL, &version), "`comm` is null");
    OK(join_alone(&part, NULL));
    REFUSED(ncclCommDestroy(comm), "destroyed");
    REFUSED(ncclCommAbort(comm), "destroyed");
    REFUSED(ncclSend(value, 1, ncclInt32, 0, comm, NULL), "destroyed");
    REFUSED(ncclCommCount((ncclComm_t)&version, &version), "never made");
}

CASE(what_is_not_supported_says_so_and_does_nothing) {
    ncclComm_t comm, part;
    void *handle;
    int *values = upload(INTS(1, 2));
    OK(join_alone(&comm, NULL));
    FAILS(ncclCommShrink(comm, NULL, 0, &part, NULL, 0), ncclInvalidUsage, "shrinking");
    FAILS(ncclCommWindowRegister(comm, values, 8, &handle, 0), ncclInvalidUsage, "windows");
    CHECK(!ncclCommRegister(comm, values, 8, &handle) && !ncclCommDeregister(comm, handle));
    OK(ncclGroupStart());
    OK(ncclAllReduce(values, values + 1, 1, ncclInt32, ncclSum, comm, NULL));
    FAILS(ncclGroupSimulateEnd(NULL), ncclInvalidUsage, "estimate");
    CHECK(synchronize(NULL) && holds(values, INTS(1, 2)));
    FAILS(ncclGroupEnd(), ncclInvalidUsage, "no open group");
}

CASE(settings_come_from_variables) {
    /* Each with a bad value, what the error says of that, and a good one. */
    const char *settings[][4] = {
        {"RANKFOLD_TIMEOUT", "-1", "RANKFOLD_TIMEOUT", " 90.5\r"},
        {"RANKFOLD_TIMEOUT", "0", "from 1 ms", ""},
        {"RANKFOLD_TRAP_DELAY", "soon", "RANKFOLD_TRAP_DELAY", "0"},
        {"RANKFOLD_WORKSPACE", "1 TiB", "RANKFOLD_WORKSPACE", "1m"},
        {"RANKFOLD_WORKSPACE", "1KiB", "from 256 KiB", "262144"},
        {"RANKFOLD_LINK", "nvlink", "peer or host", "HOST"},
        {"RANKFOLD_MAX_BLOCKS", "0", "RANKFOLD_MAX_BLOCKS", "4"},
        {"RANKFOLD_TUNING", "/nonexistent", "/nonexistent", ""},
    };
    ncclComm_t comm;
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++) {
        setenv(settings[i][0], settings[i][1], 1);
        REFUSED(join_alone(&comm, NULL), settings[i][2]);
        setenv(settings[i][0], settings[i][3], 1);
    }
    setenv("NCCL_DEBUG", "info", 1);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.commName = "the trainer";
    OK(join_alone(&comm, &config));
    ncclUniqueId id;
    setenv("RANKFOLD_MULTI_NODE", "perhaps", 1);
    REFUSED(ncclGetUniqueId(&id), "RANKFOLD_MULTI_NODE");
}
