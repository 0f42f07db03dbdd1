/* One thread that drives every rank, as llama.cpp and nccl-tests do. */
#include "rig.h"

enum { WORLD = 3 };

static ncclComm_t comms[WORLD];
static cudaStream_t streams[WORLD];
static int *in[WORLD], *out[WORLD];

#define EACH_RANK for (int r = 0; r < WORLD && use_gpu(r) >= 0; r++)

/* Makes one call on each rank `r`, with fresh buffers, and waits. */
#define TOGETHER(call)                                      \
    do {                                                    \
        EACH_RANK {                                         \
            in[r] = upload(INTS(1 + r, -10 * r, 7 - r * r)); \
            out[r] = upload(INTS(0, 0, 0));                 \
        }                                                   \
        OK(ncclGroupStart());                               \
        EACH_RANK OK(call);                                 \
        OK(ncclGroupEnd());                                 \
        EACH_RANK CHECK(synchronize(streams[r]));           \
    } while (0)
#define ON comms[r], streams[r]
#define HAS(rank, buffers, ...) CHECK(use_gpu(rank) >= 0 && holds(buffers[rank], INTS(__VA_ARGS__)))

static void init_all(void) {
    int devices[WORLD];
    EACH_RANK devices[r] = use_gpu(r), streams[r] = new_stream();
    OK(ncclCommInitAll(comms, WORLD, devices));
}

/* The inputs are 1 0 7, 2 -10 6 and 3 -20 3. */
CASE(every_collective_gives_its_result) {
    init_all();
    const int reduced[][3] = {{6, -30, 16}, {6, 0, 126}, {3, 0, 7}, {1, -20, 3}, {2, -10, 5}};
    for (ncclRedOp_t op = ncclSum; op < ncclNumOps; op++) {
        TOGETHER(ncclAllReduce(in[r], out[r], 3, ncclInt32, op, ON));
        EACH_RANK CHECK(holds(out[r], reduced[op], 3));
    }
    TOGETHER(ncclAllReduce(in[r], in[r], 3, ncclUint32, ncclMax, ON));
    HAS(1, in, 3, -10, 7);
    TOGETHER(ncclReduceScatter(in[r], in[r] + r, 1, ncclInt32, ncclSum, ON));
    HAS(1, in, 2, -30, 6);
    TOGETHER(ncclReduce(in[r], r == 2 ? out[r] : NULL, 3, ncclInt32, ncclSum, 2, ON));
    HAS(2, out, 6, -30, 16);
    TOGETHER(ncclBroadcast(r == 1 ? in[r] : NULL, out[r], 3, ncclFloat32, 1, ON));
    EACH_RANK HAS(r, out, 2, -10, 6);
    TOGETHER(ncclBcast(in[r], 8, ncclUint8, 2, ON));
    HAS(0, in, 3, -20, 7);
    TOGETHER(ncclAllGather(in[r] + r, in[r], 2, ncclBfloat16, ON));
    HAS(2, in, 1, -10, 3);
    TOGETHER(ncclAlltoAll(in[r], in[r], 1, ncclInt32, ON));
    HAS(1, in, 0, -10, -20);
    TOGETHER(ncclGather(in[r], r == 0 ? out[r] : NULL, 1, ncclInt32, 0, ON));
    HAS(0, out, 1, 2, 3);
    TOGETHER(ncclScatter(r == 1 ? in[r] : NULL, out[r], 1, ncclInt32, 1, ON));
    HAS(2, out, 6, 0, 0);
    TOGETHER(ncclAllReduce(NULL, NULL, 0, ncclFloat32, ncclSum, ON));
    EACH_RANK OK(ncclCommDestroy(comms[r]));
}

/* Each rank gives the bits of 1.0, or the integer 1, and the sum has those of 3. */
CASE(each_type_has_its_code) {
    init_all();
    const long long ones[] = {1, 1, 1, 1, 1, 1, 0x3C00, 0x3F800000, 0x3FF0LL << 48, 0x3F80, 0x38, 0x3C};
    const long long sums[] = {3, 3, 3, 3, 3, 3, 0x4200, 0x40400000, 0x4008LL << 48, 0x4040, 0x44, 0x42};
    for (ncclDataType_t type = ncclInt8; type < ncclNumTypes; type++) {
        int *one[WORLD];
        EACH_RANK one[r] = upload(INTS((int)ones[type], (int)(ones[type] >> 32)));
        TOGETHER(ncclAllReduce(one[r], out[r], 1, type, ncclSum, ON));
        HAS(1, out, (int)sums[type], (int)(sums[type] >> 32));
    }
}

CASE(a_premultiplied_sum_outlives_its_handle) {
    init_all();
    ncclRedOp_t op;
    OK(ncclGroupStart());
    EACH_RANK {
        int on_host = 10 * r;
        in[r] = upload(INTS(1 + r));
        void *factor = r == 0 ? upload(INTS(5)) : &on_host;
        OK(ncclRedOpCreatePreMulSum(&op, factor, ncclInt32, r > 0, comms[r]));
        on_host = 0;
        OK(ncclAllReduce(in[r], in[r], 1, ncclInt32, op, ON));
        OK(ncclRedOpDestroy(op, comms[r]));
    }
    OK(ncclGroupEnd());
    EACH_RANK CHECK(synchronize(streams[r]) && holds(in[r], INTS(5 * 1 + 10 * 2 + 20 * 3)));
    FAILS(ncclAllReduce(in[2], in[2], 1, ncclInt32, op, comms[2], NULL), ncclInvalidArgument, "`op`");
}

CASE(a_group_joins_and_splits_ranks_and_enqueues_only_at_its_outermost_end) {
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    OK(ncclGroupStart());
    EACH_RANK {
        streams[r] = new_stream(), in[r] = upload(INTS(1 + r));
        OK(ncclCommInitRank(&comms[r], WORLD, id, r));
    }
    OK(ncclGroupEnd());
    EACH_RANK {
        int count, rank, device;
        CHECK(!ncclCommCount(comms[r], &count) && !ncclCommUserRank(comms[r], &rank));
        CHECK(!ncclCommCuDevice(comms[r], &device) && device == use_gpu(r));
        CHECK(count == WORLD && rank == r);
    }

    OK(ncclGroupStart());
    OK(ncclGroupStart());
    EACH_RANK OK(ncclAllReduce(in[r], in[r], 1, ncclInt32, ncclSum, ON));
    OK(ncclGroupEnd());
    EACH_RANK CHECK(synchronize(streams[r]) && holds(in[r], INTS(1 + r)));
    OK(ncclGroupEnd());
    EACH_RANK CHECK(synchronize(streams[r]) && holds(in[r], INTS(6)));
    FAILS(ncclGroupEnd(), ncclInvalidUsage, "no open group");

    ncclComm_t parts[WORLD];
    OK(ncclGroupStart());
    EACH_RANK OK(ncclCommSplit(comms[r], r == 1 ? NCCL_SPLIT_NOCOLOR : 4, -r, &parts[r], NULL));
    OK(ncclGroupEnd());
    CHECK(parts[1] == NULL);
    TOGETHER(r == 1 ? ncclSuccess : ncclAllGather(in[r], out[r], 1, ncclInt32, parts[r], streams[r]));
    HAS(0, out, 3, 1, 0);
}

CASE(a_group_with_a_refused_call_makes_none) {
    init_all();
    EACH_RANK in[r] = upload(INTS(1 + r));
    OK(ncclGroupStart());
    EACH_RANK OK(ncclAllReduce(in[r], in[r], 1, ncclInt32, ncclSum, ON));
    FAILS(ncclSend(in[0], 1, ncclInt32, WORLD, comms[0], NULL), ncclInvalidArgument, "`peer` is 3");
    FAILS(ncclGroupEnd(), ncclInvalidArgument, "ncclSend was refused");
    EACH_RANK CHECK(synchronize(streams[r]) && holds(in[r], INTS(1 + r)));
    TOGETHER(ncclAllReduce(in[r], out[r], 1, ncclInt32, ncclSum, ON));
    HAS(0, out, 6, 0, 0);
}

CASE(a_ring_can_receive_into_what_it_sends) {
    enum { LEN = 40001 };
    static int values[WORLD][LEN];
    setenv("RANKFOLD_WORKSPACE", "256 KiB", 1);
    init_all();
    OK(ncclGroupStart());
    EACH_RANK {
        for (int i = 0; i < LEN; i++) values[r][i] = WORLD * i + r;
        in[r] = upload(values[r], LEN);
        OK(ncclRecv(in[r], LEN, ncclInt32, (r + WORLD - 1) % WORLD, ON));
        OK(ncclSend(in[r], LEN, ncclInt32, (r + 1) % WORLD, ON));
    }
    OK(ncclGroupEnd());
    EACH_RANK CHECK(synchronize(streams[r]) && holds(in[r], values[(r + WORLD - 1) % WORLD], LEN));
}

/* PyTorch's pipelines begin like this, with one tensor for both neighbours. */
CASE(the_later_of_two_receives_into_one_buffer_wins) {
    init_all();
    EACH_RANK in[r] = upload(INTS(r, 10 + r, 20 + r)), out[r] = upload(INTS(0, 0, 0));
    OK(ncclGroupStart());
    EACH_RANK {
        int next = (r + 1) % WORLD, previous = (r + WORLD - 1) % WORLD;
        OK(ncclSend(in[r], 3, ncclInt32, next, ON));
        OK(ncclSend(in[r], 2, ncclInt32, previous, ON));
        OK(ncclRecv(out[r], 3, ncclInt32, previous, ON));
        OK(ncclRecv(out[r], 2, ncclInt32, next, ON));
    }
    OK(ncclGroupEnd());
    EACH_RANK CHECK(synchronize(streams[r]));
    HAS(0, out, 1, 11, 22);
    HAS(2, out, 0, 10, 21);
}

/* Each call is on a new stream, which is destroyed at once, and only the last is waited for. */
CASE(calls_keep_their_order_across_streams) {
    init_all();
    EACH_RANK in[r] = upload(INTS(1 + r)), out[r] = upload(INTS(0));
    for (int call = 0; call < 4; call++) {
        /* On a shared GPU, a new stream could get the hardware queue of a destroyed one that still waits. */
        cudaStream_t fresh[WORLD];
        EACH_RANK fresh[r] = new_stream();
        EACH_RANK OK(ncclAllReduce(in[r], in[r], 1, ncclInt32, ncclSum, comms[r], fresh[r]));
        EACH_RANK destroy_stream(fresh[r]);
    }
    /* The receive is on the stream that is waited for, and the send that runs with it is not. */
    OK(ncclGroupStart());
    EACH_RANK {
        OK(ncclSend(in[r], 1, ncclInt32, (r + 1) % WORLD, comms[r], new_stream()));
        OK(ncclRecv(out[r], 1, ncclInt32, (r + WORLD - 1) % WORLD, ON));
    }
    OK(ncclGroupEnd());
    EACH_RANK CHECK(synchronize(streams[r]) && holds(out[r], INTS(6 * 27)));
}

#ifdef ON_GPU
CASE(a_graph_keeps_its_order_with_plain_calls_and_outlives_its_communicator) {
    init_all();
    cudaGraphExec_t graphs[WORLD];
    EACH_RANK {
        cudaGraph_t graph;
        cudaStream_t stream = new_stream();
        in[r] = upload(INTS(1 + r));
        CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) == cudaSuccess);
        OK(ncclAllReduce(in[r], in[r], 1, ncclInt32, ncclSum, comms[r], stream));
        OK(ncclBcast(in[r], 1, ncclInt32, 0, comms[r], stream));
        ncclResult_t state;
        CHECK(ncclCommGetAsyncError(comms[r], &state) == ncclSuccess && state == ncclSuccess);
        CHECK(cudaStreamEndCapture(stream, &graph) == cudaSuccess);
        CHECK(cudaGraphInstantiate(&graphs[r], graph, 0) == cudaSuccess);
        CHECK(cudaGraphUpload(graphs[r], stream) == cudaSuccess && synchronize(stream));
    }
    EACH_RANK {
        CHECK(cudaGraphLaunch(graphs[r], new_stream()) == cudaSuccess);
        OK(ncclAllReduce(in[r], in[r], 1, ncclInt32, ncclSum, ON));
    }
    EACH_RANK CHECK(synchronize(streams[r]) && holds(in[r], INTS(18)));
    EACH_RANK OK(ncclCommDestroy(comms[r]));
    EACH_RANK CHECK(cudaGraphLaunch(graphs[r], streams[r]) == cudaSuccess);
    EACH_RANK CHECK(synchronize(streams[r]) && holds(in[r], INTS(54)));
}
#endif
