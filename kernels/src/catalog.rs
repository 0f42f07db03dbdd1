//! Every kernel that rankfold ships. The host loads what stands here, and the PTX audit holds each
//! kernel to the barriers and shuffles that its row counts.
//!
//! The driver compiles a PTX module at a time. A group loads `any_world`, and the `world` module of
//! its size if there is one. Only a program that uses them loads the norm's `fusions`.

use crate::collective::{
    agree, all_gather, all_reduce, all_to_all, any_one_shot, any_two_shot, broadcast,
    coded_two_shot, envelope, inter_node, pull, raw_all_to_all, raw_two_shot, reduce_scatter,
    routed, send_recv, small_all_reduce, spread,
};
use crate::family::families;
use crate::local::train::{
    exchange, expand, feedback, int8, map, one_bit, optimize, reduce, scaler, select,
};
use crate::local::{codec, copy, fold, matvec, timing};
use crate::norm::fusions;
use crate::norm::over_channels::WIDTH;
use crate::protocol::device_comm::MAX_WORLD;
use crate::protocol::{channel, fifo, peer_barrier};
use crate::{SyncCounts, norm, warp};

const NORM_BYTES: u32 = norm::shared_bytes(warp::SIZE, 0);
/// One block may have a task for each end of every FIFO, and those for copies.
const TASKS_BYTES: u32 = send_recv::shared_bytes(2 * fifo::MAX_FIFOS + fifo::MAX_PER_PEER);

families! {
    OneShot("one_shot", all_reduce::Args): all_reduce::OneShot<N, EXACT>,
        general(4), exact(2, 4, 8), shared(0) => barriers(2 + for_host(EXACT));
    // Between two ranks, the second shot saves no traffic.
    TwoShot("two_shot", all_reduce::Args): all_reduce::TwoShot<N, EXACT>,
        general(4), exact(4, 8), shared(0) => barriers(2 + for_host(EXACT));
    SmallOneShot("small_one_shot", all_reduce::Args): small_all_reduce::SmallAllReduce<N, false>,
        exact(2, 4, 8), shared(0) => barriers(0);
    SmallTwoShot("small_two_shot", all_reduce::Args): small_all_reduce::SmallAllReduce<N, true>,
        exact(4, 8), shared(0) => barriers(0);
    NormOneShot("norm_one_shot", norm::Args): norm::OneShot<N, EXACT>,
        general(4), exact(2, 4, 8), shared(NORM_BYTES) => of_norm(3 + for_host(EXACT), 1);
    NormTwoShot("norm_two_shot", norm::Args): norm::TwoShot<N, EXACT>,
        general(2), exact(2, 4, 8), shared(NORM_BYTES) => of_norm(3 + for_host(EXACT), N);
    SmallNormOneShot("small_norm_one_shot", norm::Args): norm::small::Small<N, false>,
        exact(2, 4, 8), shared(NORM_BYTES) => of_norm(1, 1);
    SmallNormTwoShot("small_norm_two_shot", norm::Args): norm::small::Small<N, true>,
        exact(4, 8), shared(NORM_BYTES) => of_norm(1, N);
    NormExchange("norm_exchange", norm::Args): norm::Exchange<N, EXACT>,
        general(4), exact(2, 4, 8), shared(0) => barriers(for_host(EXACT));
    NormFinish("norm_finish", norm::Args): norm::Finish<N, EXACT>,
        general(2), exact(2, 4, 8), shared(NORM_BYTES) => of_norm(3 + for_host(EXACT), N);
    NormOverChannels("norm_raw", norm::over_channels::Args):
        norm::over_channels::OverChannels<N, { 8 / N }>,
        exact(2, 4, 8), shared(channel::SHARED_BYTES) => of_norm(4, WIDTH).cluster_barriers(0);
    RawTwoShot("raw", raw_two_shot::Args): raw_two_shot::RawTwoShot<N, { 8 / N }, EXACT>,
        general(4), exact(2, 4, 8), shared(channel::SHARED_BYTES) => barriers(3);
    CodedTwoShot("coded", coded_two_shot::Args): coded_two_shot::CodedTwoShot,
        general(1), shared(coded_two_shot::SHARED_BYTES) => barriers(9).shuffles(5 * 3);
    Pull("pull", pull::Args): pull::Pull<N, { unrolled(N, EXACT, 8) }, EXACT, false>,
        general(4), exact(2, 4, 8), shared(peer_barrier::SHARED_BYTES) => barriers(5);
    PullStaged("pull_staged", pull::Args): pull::Pull<N, { unrolled(N, EXACT, 4) }, EXACT, true>,
        exact(2, 4, 8), shared(pull::shared_bytes(warp::SIZE, 8)) => barriers(5);
    Routed("routed", routed::Args): routed::Routed,
        general(1), shared(channel::SHARED_BYTES) => barriers(2);
    Spread("spread", spread::Args): spread::Spread,
        general(1), shared(channel::SHARED_BYTES) => barriers(2);
    AllGather("gather", all_gather::Args): all_gather::AllGather<N, EXACT>,
        general(4), exact(2, 4, 8), shared(0) => barriers(2 + for_host(EXACT));
    ReduceScatter("scatter", reduce_scatter::Args): reduce_scatter::ReduceScatter<N, EXACT>,
        general(4), exact(2, 4, 8), shared(0) => barriers(2 + for_host(EXACT));
    Broadcast("broadcast", broadcast::Args): broadcast::Broadcast<N, EXACT>,
        general(8), exact(2, 4, 8), shared(0) => barriers(for_host(EXACT));
    AllToAll("all_to_all", all_to_all::Args): all_to_all::AllToAll<N, EXACT>,
        general(2), exact(2, 4, 8), shared(0) => barriers(2 + for_host(EXACT));
    RawAllToAll("raw_all_to_all", raw_all_to_all::Args): raw_all_to_all::RawAllToAll,
        general(1), shared(channel::SHARED_BYTES) => barriers(2);
    AnyOneShot("any_one_shot", any_one_shot::Args): any_one_shot::AnyOneShot<N>,
        general(4), shared(0) => barriers(3);
    AnyTwoShot("any_two_shot", any_two_shot::Args): any_two_shot::AnyTwoShot<N>,
        general(4), shared(channel::SHARED_BYTES) => barriers(3);
    SendRecv("send_recv", send_recv::Few): send_recv::SendRecv<{ send_recv::FEW }, { send_recv::FEW }>,
        general(1), shared(TASKS_BYTES) => barriers(3);
    SendRecvMany("send_recv_many", send_recv::Many):
        send_recv::SendRecv<{ 2 * MAX_WORLD }, { send_recv::MAX_MESSAGES }>,
        general(1), shared(TASKS_BYTES) => barriers(3);
    Agree("agree", agree::Args): agree::Agree,
        general(1), shared(0) => barriers(0);
}

/// The families that a group does not load at set-up.
pub mod with_fusions {
    use super::{
        NORM_BYTES, OF_SMALL_EXCHANGE, WIDTH, families, fusions, of_fused_exchange, of_fusions,
        of_sharded,
    };

    families! {
        OneShot("fusions_one_shot", fusions::Args): fusions::OneShot<N, EXACT>,
            general(4), exact(2, 4, 8), shared(NORM_BYTES) in "fusions" => of_fused_exchange(1, EXACT);
        Small("fusions_small", fusions::Args): fusions::Small<N>,
            exact(2, 4, 8), shared(NORM_BYTES) in "fusions" => OF_SMALL_EXCHANGE;
        TwoShot("fusions_two_shot", fusions::Args): fusions::TwoShot<N, EXACT>,
            general(2), exact(2, 4, 8), shared(NORM_BYTES) in "fusions" => of_fused_exchange(N, EXACT);
        Sharded("fusions_sharded", fusions::Args): fusions::Sharded<N, EXACT>,
            general(2), exact(2, 4, 8), shared(NORM_BYTES) in "fusions" => of_sharded(EXACT);
        OverChannels("fusions_raw", fusions::over_channels::Args): fusions::over_channels::OverChannels<N, { 8 / N }>,
            general(4), shared(NORM_BYTES) in "fusions" => of_fusions(3, WIDTH, true).cluster_barriers(0);
    }
}

crate::entries! {
    codec {
        // Four vec8s for each type, and one on the slow path.
        encode: codec::Encode => barriers(0).shuffles(3 * 15 + 5),
        decode: codec::Decode,
    }
    steps {
        copy: copy::Fill,
        signal: copy::Signal,
        fold: fold::FoldBuffers,
    }
    local {
        norm_staged: norm::Alone<true> => of_norm(1, 4),
        norm_unstaged: norm::Alone<false> => of_norm(1, 2),
    }
    fusions {
        fusions_finalize_any: fusions::Finalize<false>,
        fusions_finalize: fusions::Finalize<true>,
        fusions_alone_any: fusions::Alone<2, false> => of_fusions(0, 2, false),
        fusions_alone: fusions::Alone<4, true> => of_fusions(0, 4, true),
    }
    map {
        map: map::Map,
        clip: map::Clip,
        unscale: scaler::Unscale,
        update_scale: scaler::Update,
    }
    exchange {
        begin_micro_batch: exchange::Begin,
        pack_tiles: exchange::PackTiles,
        settle: exchange::Settle,
        check_finite: exchange::CheckFinite,
        unpack_tiles: exchange::UnpackTiles,
    }
    statistics {
        partial_sum: reduce::Partial<reduce::Sum> => block_reductions(1, 1),
        partial_product: reduce::Partial<reduce::Product> => block_reductions(1, 1),
        partial_range: reduce::Partial<reduce::Range> => block_reductions(1, 2),
        partial_squares: reduce::Partial<reduce::Squares> => block_reductions(1, 2),
        partial_mean: reduce::Partial<reduce::Mean> => block_reductions(1, 2),
        finish_sum: reduce::Finish<reduce::Sum> => block_reductions(1, 1),
        finish_product: reduce::Finish<reduce::Product> => block_reductions(1, 1),
        finish_range: reduce::Finish<reduce::Range> => block_reductions(1, 2),
        finish_squares: reduce::Finish<reduce::Squares> => block_reductions(1, 2),
        finish_mean: reduce::Finish<reduce::Mean> => block_reductions(1, 2),
    }
    optimize {
        advance: optimize::Advance => barriers(1),
        sgd: optimize::Sgd<false>,
        sgd_with_state: optimize::Sgd<true>,
        adamw: optimize::AdamW<false>,
        adamw_with_master: optimize::AdamW<true>,
    }
    quantize {
        encode_int8: int8::Encode,
        decode_int8: int8::Decode,
        // Three block reductions of two words, and three shuffles for each quad.
        classify: one_bit::Classify => barriers(6).shuffles(60 + 12),
        levels: one_bit::Levels => block_reductions(3, 2),
        keep_error: one_bit::KeepError,
        decode_bits: one_bit::Decode,
        feedback: feedback::Feedback => barriers(0).shuffles(5),
    }
    select {
        histogram_all: select::Histogram => barriers(2),
        histogram_marked: select::MarkedHistogram => barriers(2),
        pick: select::Pick => block_reductions(1, 1),
        tally: select::Tally => block_reductions(1, 2),
        scan: select::Scan => block_reductions(1, 1),
        write: select::Write => block_reductions(1, 1),
        expand: expand::Expand => barriers(2),
    }
    inter_node {
        enter: inter_node::Enter,
        report: inter_node::Report,
        leave: inter_node::Leave,
        write_envelopes: envelope::Write => block_reductions(1, 1),
        compare_envelopes: envelope::Compare,
        verify_messages: envelope::Verify => block_reductions(1, 1),
        poison_messages: envelope::Poison,
    }
    timing {
        empty: timing::Empty,
        gate: timing::Gate,
        producer: timing::Producer,
    }
    matvec {
        product: matvec::Product => matvec::PRODUCT_SYNC_COUNTS,
        product_all_reduce_2: matvec::ProductAllReduce<2, true> => matvec::EXACT_SYNC_COUNTS,
        product_all_reduce_4: matvec::ProductAllReduce<4, true> => matvec::EXACT_SYNC_COUNTS,
    }
}

/// The entries of all tables.
#[cfg(not(target_arch = "nvptx64"))]
pub fn for_each_entry(action: impl FnMut(&crate::EntryInfo)) {
    struct Entries<A>(A);

    impl<A: FnMut(&crate::EntryInfo)> crate::family::Visitor for Entries<A> {
        fn visit<F: crate::family::Family>(&mut self) {
            F::VARIANTS.iter().for_each(|variant| self.0(&variant.entry));
        }
    }

    let mut entries = Entries(action);
    visit_families(&mut entries);
    with_fusions::visit_families(&mut entries);
    ENTRIES.iter().for_each(entries.0);
}

/// The packs of each rank that a thread has in flight, so that an exact variant has `packs` in all.
const fn unrolled(world: usize, exact: bool, packs: usize) -> usize {
    if exact { packs.div_ceil(world) } else { 1 }
}

const fn barriers(count: usize) -> SyncCounts {
    SyncCounts::NONE.barriers(count)
}

/// The barrier for host memory, which only a general Lamport kernel has.
const fn for_host(is_exact: bool) -> usize {
    if is_exact { 0 } else { 1 }
}

/// Three shuffles for each pack of a batch, and five for the row.
const fn row_shuffles(batch: usize) -> usize {
    3 * batch + 5
}

const fn of_norm(block_barriers: usize, batch: usize) -> SyncCounts {
    barriers(block_barriers).cluster_barriers(1).shuffles(row_shuffles(batch))
}

/// A row has three reductions, of which a general kernel's first two are one loop. A fast kernel also
/// finds the peaks of groups: by three shuffles for two packs, or four for a single one.
const fn of_fusions(protocol_barriers: usize, batch: usize, is_fast: bool) -> SyncCounts {
    let for_groups = if batch == 1 { 4 } else { 3 * batch / 2 };
    let (reductions, others) = if is_fast { (3, for_groups) } else { (2, 0) };
    let shuffles = reductions * row_shuffles(batch) + others;
    barriers(protocol_barriers + reductions).cluster_barriers(1).shuffles(shuffles)
}

const fn of_fused_exchange(batch: usize, is_fast: bool) -> SyncCounts {
    of_fusions(2 + for_host(is_fast), batch, is_fast)
}

/// It has one round, and no first norm.
const OF_SMALL_EXCHANGE: SyncCounts =
    barriers(2).cluster_barriers(1).shuffles(2 * row_shuffles(1) + 4);

/// Four more shuffles bring the codes of two packs together.
const fn of_sharded(is_fast: bool) -> SyncCounts {
    of_fused_exchange(1, is_fast).plus(SyncCounts::NONE.shuffles(4))
}

/// Of values of that many 32-bit words.
const fn block_reductions(count: usize, words: usize) -> SyncCounts {
    barriers(2 * count).shuffles(10 * count * words)
}
